"""Finds what a launch starts from: its description, its network, and a checkpoint if there is one.

This comes before TensorFlow loads, so that bad input is refused at once. The first learner reads
the files, and every rank then resolves the settings for itself.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from train_procgen.envs.vec_env import VecEnv
from train_procgen.errors import UsageError
from train_procgen.methods.parts import Method, make_evaluation_addons, make_method, wrapped_spaces
from train_procgen.networks.spec import CUSTOM, NetworkSpec
from train_procgen.runtime.ranks import Ranks
from train_procgen.settings.environment import OF_ANY_GAME, EnvConfig
from train_procgen.settings.identity import describe_weights
from train_procgen.settings.network import Spaces
from train_procgen.settings.options import Scope, convert
from train_procgen.settings.resolve import Layer, combine, draw_seed, resolve
from train_procgen.settings.spec import RunSpec
from train_procgen.settings.training import FLAGS, FolderConfig
from train_procgen.settings.user_code import UserCode, code_in, is_gymnasium_id
from train_procgen.storage.checkpoint import Checkpoint
from train_procgen.storage.code_copies import with_todays_fingerprints
from train_procgen.storage.evaluations import finished_update
from train_procgen.storage.folder import RunFolder
from train_procgen.storage.lookup import Found, find_checkpoints
from train_procgen.storage.record import RunRecord, is_complete, read_record
from train_procgen.storage.wandb_link import require_wandb
from train_procgen.storage.weights import with_trunk

_SHAPING = ("lstm", "frame_stack", "space_to_depth", "normalize_obs")  # settings of the weights


@dataclass(frozen=True)
class Start:
    spec: RunSpec
    method: Method
    spaces: Spaces  # of the environment, inside any wrappers
    network: NetworkSpec
    record: RunRecord | None = None  # of the run that is resumed
    path: Path | None = None  # of the checkpoint
    checkpoint: Checkpoint | None = field(default=None, repr=False)  # the run's, or --load_path's
    done: int = 0  # updates

    @property
    def is_complete(self) -> bool:
        return is_complete(self.spec, self.record, self.done)

    @property
    def is_extended(self) -> bool:
        """Whether the run is resumed with another budget than its checkpoint had."""
        saved = self.checkpoint.spec() if self.checkpoint and self.done else self.spec
        return saved.global_timesteps != self.spec.global_timesteps


def find_start(
    layers: Sequence[Layer],
    world: Ranks,
    ranks: int | Sequence[str],
    folder: RunFolder | None = None,
    *,
    defaults: Layer | None = None,
    env: VecEnv | None = None,
) -> Start:
    """All ranks of `world` call this together. `ranks` and `defaults` are as in `resolve`.

    `folder` is the root's --log_dir, and `env` is the user's own environment, if there is one.
    """
    given = combine(layers)
    record, found = world.from_root(lambda: _read_run(given, folder))
    done = (found[1].update if found else record and record.finished) or 0
    has_evaluated = bool(found and found[1].best)
    stored = record.to_resume(done, has_evaluated=has_evaluated) if record else None
    load_path = record.spec.config.load_path if record else given.get("load_path")
    parent = None if done else world.from_root(lambda: _read_weights(load_path))

    inherited = settings_of_weights(parent[1]) if parent else {}
    if parent and not (env or record):
        inherited |= _task_of(*parent, given)

    def spaces_of(spec: RunSpec) -> Spaces:
        spec.code.require_findable()
        addons = make_evaluation_addons(spec.settings, spec.code, {})
        return wrapped_spaces(env or spec.config, addons)

    spec = resolve(
        layers,
        ranks,
        stored,
        defaults={**(defaults or {}), "seed": world.broadcast(draw_seed())},
        weights=inherited,
        has_images=lambda spec: spaces_of(spec).has_images,
    )
    goes_on = not is_complete(spec, record, done)
    if spec.config.wandb_project and goes_on:
        world.from_root(require_wandb)
    spaces = spaces_of(spec)
    method = make_method(spec, spaces)
    if (done or found) and goes_on:
        require_extendable(found, done)
    if found:
        path, checkpoint = found
        checkpoint.network.require_spaces(spaces, path)
        return Start(spec, method, spaces, checkpoint.network, record, path, checkpoint, done)
    if parent:
        checkpoint = _fitted(*parent, spec, spaces, method)
        return Start(spec, method, spaces, checkpoint.network, record, parent[0], checkpoint)
    network = NetworkSpec.of(spec.config, spaces, **method.heads)
    return Start(spec, method, spaces, network, record, done=done)


def require_extendable(newest: Found | None, done: int) -> None:
    """Refuse to train on after `done` updates, unless the newest checkpoint allows it."""
    if not newest:
        raise UsageError(
            f"the run finished its {done} updates, and cannot be extended without a checkpoint. "
            "Start a new run in another folder"
        )
    if not newest[1].can_resume:
        raise UsageError(
            f"{newest[0]} holds weights only: start a new run from it with --load_path"
        )


def settings_of_weights(checkpoint: Checkpoint) -> dict[str, Any]:
    """The settings that a new run takes from the weights that it starts from."""
    network, settings = checkpoint.network, dict[str, Any]()
    if network.trunk != CUSTOM:
        settings["network"] = network.trunk
    for name in ("depths", *_SHAPING):
        settings[name] = getattr(network, name)
    if checkpoint.settings.get("seed") is not None:  # a run trained them
        parent = describe_weights(checkpoint.spec(), checkpoint.update)
        settings["origin"] = {"started_from": parent}
    return settings


def _task_of(path: Path, checkpoint: Checkpoint, given: Layer) -> dict[str, Any]:
    """The game, mode, levels and game options that a new run takes from its first weights."""
    settings = checkpoint.settings
    if "env_name" not in settings and "env_name" not in given:
        raise UsageError(f"{path} does not record one game: give --env_name")
    UserCode(given).require_named_again(path, settings, "env_name")
    names = OF_ANY_GAME if is_gymnasium_id(str(given.get("env_name"))) else EnvConfig.names()
    return {name: settings[name] for name in names if name in settings}


def _read_run(
    given: Mapping[str, Any], folder: RunFolder | None
) -> tuple[RunRecord | None, Found | None]:
    """Read the run to resume, and its newest checkpoint. A new run has neither."""
    if not FolderConfig.pick(given).resume:
        return None, None
    if folder is None:
        raise UsageError("--resume needs --log_dir, the folder of the run")
    if not folder.holds_a_run() or (_describes_a_run(given) and not folder.holds_work()):
        return None, None
    record = read_record(folder.path)
    if record.made_by != "train":
        raise UsageError(
            f"--resume is not allowed for {folder.path}, which {record.made_by}() wrote: its "
            "environment is not stored. Start from its weights with load_path"
        )
    folder.lock()
    record = with_todays_fingerprints(folder.path, record, UserCode(given))
    if found := folder.newest_checkpoint():
        path, checkpoint = found
        problems = record.disagreements(checkpoint)
        if path.stem.isdecimal() and checkpoint.update != int(path.stem):
            problems.append(f"the file's name (it holds update {checkpoint.update})")
        if problems:
            raise UsageError(
                f"--resume cannot continue from {path}, which disagrees with {folder.record_path} "
                f"on {', '.join(problems)}. Undo the edit, or move away a checkpoint from another "
                "run. To change the experiment, start a new run with --load_path"
            )
        return record, found
    return replace(record, finished=finished_update(folder.path, record) or None), None


def _describes_a_run(given: Mapping[str, Any]) -> bool:
    """Whether the user gave an experiment's settings, and not only what any resume may need."""
    needed = (Scope.LAUNCH, Scope.COURSE)
    return any(
        name in ("preset", "num_envs")
        or name not in FLAGS
        or not (FLAGS[name].metadata["scope"] in needed or code_in(value))
        for name, value in given.items()
    )


def _read_weights(load_path: Any) -> Found | None:
    if (load_path := convert(FLAGS["load_path"], load_path)) is None:
        return None
    try:
        path, checkpoint = next(find_checkpoints(Path(load_path), "latest"))
    except UsageError as error:
        raise UsageError(f"--load_path: {error}") from None
    return path, checkpoint.without_ranks()


def _fitted(
    path: Path, checkpoint: Checkpoint, spec: RunSpec, spaces: Spaces, method: Method
) -> Checkpoint:
    """Refuse weights that do not fit the run, and say where the run's value head gets its input."""
    checkpoint.network.require_spaces(spaces, path)
    checkpoint, config = with_trunk(path, checkpoint, spec.code), spec.config
    network, value_network = checkpoint.network, method.algorithm.value_network
    for flag, asked, found in (
        ("network", CUSTOM if code_in(config.network) else config.network, network.trunk),
        ("depths", config.channels, network.depths),
        *((n, getattr(config, n), getattr(network, n)) for n in _SHAPING),
    ):
        if asked != found:
            raise UsageError(f"--{flag} {asked} does not fit {path}, whose network has {found}")
    if network.value_support != method.heads["value_support"]:
        raise UsageError(
            f"the value head of {path} has another value_support than --algorithm "
            f"{config.algorithm}: use the algorithm and the options that it was trained with"
        )
    if network.value_network == "separate":
        if value_network == "detached":
            raise UsageError(f"{path} has a separate value network, where this algorithm has none")
    elif value_network == "separate":
        raise UsageError(
            f"--algorithm {config.algorithm} needs a separate value network, and {path} has none"
        )
    else:  # a shared and a detached value head have the same weights
        network = replace(network, value_network=value_network)
    network = replace(network, greedy=method.heads["greedy"])
    return replace(checkpoint, network=network, progress=None)
