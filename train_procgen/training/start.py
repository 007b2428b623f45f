"""Settles what a run starts from: its plan, its network, and a checkpoint if there is one.

Rank 0 does this before TensorFlow loads, so that bad input is refused at once.
"""

from collections.abc import Collection
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from train_procgen.cli.screen import say
from train_procgen.envs.vec_env import VecEnv
from train_procgen.errors import UsageError
from train_procgen.methods.assembly import (
    make_parts,
    require_same_options,
    split_options,
    with_method,
    wrapped_spaces,
)
from train_procgen.methods.regularizers import require_croppable
from train_procgen.networks.spec import CUSTOM, NetworkSpec
from train_procgen.settings.identity import describe_start
from train_procgen.settings.network import MLP, NetworkConfig, Spaces
from train_procgen.settings.plan import LEARNER, Plan, plan_new_run
from train_procgen.settings.resume import plan_resumed_run
from train_procgen.settings.training import TrainConfig
from train_procgen.settings.user_code import CODE_FLAGS, UserCode
from train_procgen.storage.build import ASSUMED_NETWORK, with_trunk
from train_procgen.storage.checkpoint import Checkpoint
from train_procgen.storage.folder import RunFolder
from train_procgen.storage.lookup import find_checkpoints
from train_procgen.storage.record import RunMetadata, read_metadata
from train_procgen.storage.wandb_link import require_wandb


@dataclass(frozen=True)
class StartState:
    plan: Plan
    network: NetworkSpec
    stored: RunMetadata | None = None  # of the run that is resumed
    checkpoint: Checkpoint | None = None  # to resume from, or from --load_path
    done: int = 0  # updates


def start_or_resume(code: UserCode, ranks: int, folder: RunFolder | None) -> StartState:
    """Follow the train command's settings, which are `code.settings`."""
    given = code.settings
    if given.get("resume"):
        if folder is None:
            raise UsageError("--resume needs --log_dir, the folder of the run")
        if folder.holds_a_run() and not (_describes_a_run(code) and folder.holds_only_settings()):
            return _resume(code, ranks, folder)
    plan = plan_new_run(with_method(given, code), ranks)
    if folder:
        folder.refuse_to_overwrite()
    return start_new(plan, code, given)


def _describes_a_run(code: UserCode) -> bool:
    """Whether the user gave an experiment's settings, and not only what any resume may need."""
    names = {*TrainConfig.experiment_names(), "preset"} - {"precision"}
    given, options = split_options(code.settings)
    return bool(options) or any(name in names and not code.names(name) for name in given)


def start_new(
    plan: Plan, code: UserCode, named: Collection[str], env: VecEnv | None = None
) -> StartState:
    """`named` are the settings that the user chose. `env` is the user's own environment."""
    spaces, value_network = _check_needs(plan, code, env)
    if plan.config.load_path is not None:
        try:
            start = _from_stored_weights(plan, code, named, spaces, value_network)
        except UsageError as error:
            raise UsageError(f"--load_path: {error}") from None
    else:
        if "network" not in named and not spaces.has_images:
            plan = plan.changed(network=MLP)
        start = StartState(plan, NetworkSpec.of(plan.config, spaces, value_network))
    if start.network.spaces != spaces:
        note = f"observations of {spaces.obs_shape} are read as [channel, height, width]"
        start = replace(start, plan=start.plan.changed(note))
    if plan.config.training_mode and start.network.trunk != CUSTOM:
        raise UsageError("--training_mode is for your own Keras network, named with --network")
    require_croppable(plan.config, start.network)
    make_parts(start.plan.config, code)  # they check the settings that came from --load_path
    return start


def _resume(code: UserCode, ranks: int, folder: RunFolder) -> StartState:
    stored = read_metadata(folder.metadata_path)
    if stored.made_by != "train":
        raise UsageError(
            f"--resume is not allowed for {folder.path}, which {stored.made_by}() wrote: its "
            "environment is not stored. Start from its weights with load_path"
        )
    folder.lock()
    path, checkpoint = folder.newest_checkpoint(say) or (None, None)
    if path and checkpoint:
        _require_own_checkpoint(path, checkpoint, stored, folder)
    has_best = bool(checkpoint and (checkpoint.progress or {}).get("best"))
    given, first = split_options(code.settings)[0], stored.first_plan()
    plan = plan_resumed_run(given, stored.plan(), first, ranks, has_best=has_best)
    code.require_named_again("the run", stored.settings, *CODE_FLAGS)
    require_same_options(plan.config, code)
    if checkpoint is None:
        afresh = plan.changed("the run has no whole checkpoint, so it starts afresh")
        return replace(start_new(afresh, code, code.settings), stored=stored)
    done = checkpoint.update or 0
    if done < plan.updates:
        if not checkpoint.progress:
            raise UsageError(f"{path} holds weights only: start a new run from it with --load_path")
        checkpoint.network.require_spaces(_check_needs(plan, code)[0], path)
        plan = plan.changed(f"resuming after update {done}")
        is_extended = plan.config.global_timesteps != checkpoint.settings["global_timesteps"]
        if is_extended and plan.config.has_linear_schedule:
            plan = plan.changed(
                "warning: this resume is not exact: the linear schedule now ends at the new "
                "budget, and so jumps back up"
            )
        if len(folder.read_logs(done)[LEARNER]) < done:
            plan = plan.changed("warning: rows are missing from the log, and stay missing")
    return StartState(plan, checkpoint.network, stored, checkpoint, done)


def _require_own_checkpoint(
    path: Path, checkpoint: Checkpoint, stored: RunMetadata, folder: RunFolder
) -> None:
    found = stored.disagreements(checkpoint)
    if path.stem.isdecimal() and checkpoint.update != int(path.stem):
        found.append(f"the file's name (it holds update {checkpoint.update})")
    if found:
        raise UsageError(
            f"--resume cannot go on from {path}, which disagrees with {folder.metadata_path} on "
            f"{', '.join(found)}. Undo the edit, or move away a checkpoint from another run. To "
            "change the experiment, start a new run with --load_path"
        )


def _from_stored_weights(
    plan: Plan, code: UserCode, named: Collection[str], spaces: Spaces, value_network: str
) -> StartState:
    path, checkpoint = next(find_checkpoints(Path(plan.config.load_path or ""), "latest", say))
    checkpoint.network.require_spaces(spaces, path)
    checkpoint = with_trunk(path, checkpoint, code)
    settings = _inherited_settings(path, checkpoint.network, plan.config, named)
    if checkpoint.network.value_network != "separate":  # the other two have the same weights
        if value_network == "separate":
            raise UsageError(
                f"--algorithm {plan.config.algorithm} needs a separate value network, and {path} "
                "has none"
            )
        spec = replace(checkpoint.network, value_network=value_network)
        checkpoint = replace(checkpoint, network=spec)
    elif value_network == "detached":
        raise UsageError(f"{path} has a separate value network, where this algorithm has none")
    weights, notes = replace(checkpoint, progress=None), [f"starting from {path}"]
    if checkpoint.from_baselines and checkpoint.network.trunk != CUSTOM:
        notes.append(ASSUMED_NETWORK)
    former_game = checkpoint.settings.get("env_name")
    if "env_name" not in named and former_game != plan.config.env_name:
        known = f"was trained on {former_game}" if former_game else "does not record its game"
        notes.append(
            f"warning: {path} {known}, and without --env_name this run plays {plan.config.env_name}"
        )
    if parent := describe_start(checkpoint.settings, checkpoint.update, plan.config.env_name):
        settings["origin"] = {**(plan.config.origin or {}), "started_from": parent}
    return StartState(plan.changed(*notes, **settings), checkpoint.network, checkpoint=weights)


def _inherited_settings(
    path: Path, stored: NetworkSpec, config: NetworkConfig, named: Collection[str]
) -> dict[str, Any]:
    """The settings that describe a stored network. Those that the user `named` must agree."""
    pairs = {
        ("network",): (CUSTOM if ":" in config.network else config.network, stored.trunk),
        ("depths", "width"): (config.channels, stored.depths),
        ("lstm",): (config.lstm, stored.lstm),
        ("frame_stack",): (config.frame_stack, stored.frame_stack),
        ("normalize_obs",): (config.normalize_obs, stored.normalize_obs),
    }
    settings = {}
    for flags, (asked, found) in pairs.items():
        if asked != found:
            for flag in set(flags) & set(named):
                raise UsageError(
                    f"--{flag} {getattr(config, flag)} does not fit {path}, whose network has "
                    f"{flags[0]} {found}"
                )
            settings[flags[0]] = found
    return settings


def _check_needs(plan: Plan, code: UserCode, env: VecEnv | None = None) -> tuple[Spaces, str]:
    """Refuse a run that cannot work. Return its spaces, and its algorithm's value network."""
    if plan.config.wandb_project:
        require_wandb()
    code.check()
    algorithm, addons = make_parts(plan.config, code)
    return wrapped_spaces(env or plan.config, addons), algorithm.value_network
