"""Finds the checkpoints that a command should play, and the levels to play them on.

Rank 0 does this before TensorFlow loads, so that bad input is refused at once.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from train_procgen.build import require_trunk
from train_procgen.config.environment import EnvConfig
from train_procgen.config.evaluation import AgentConfig
from train_procgen.config.games import LEVEL_LIMIT
from train_procgen.config.training import ComputeConfig
from train_procgen.config.user_code import UserCode, code_in
from train_procgen.envs.factory import spaces_of
from train_procgen.errors import UsageError
from train_procgen.evaluation.levels import LevelSet, level_sets
from train_procgen.networks.spec import CUSTOM
from train_procgen.parallel.host import refuse_absent_gpu
from train_procgen.runs.checkpoint import Checkpoint
from train_procgen.runs.exports import check_outputs
from train_procgen.runs.lookup import find_checkpoints
from train_procgen.terminal.screen import say

_LEVEL_FLAGS = ("start_level", "num_levels")


@dataclass(frozen=True)
class EvalTarget:
    run: str  # as the user named it
    path: Path
    checkpoint: Checkpoint
    env: EnvConfig  # the run's, overridden by the flags
    training_levels: range | None  # None if unknown, or of another game or mode
    level_sets: list[LevelSet]
    no_gap: str | None  # why there is only one set

    def identify(self, levels: LevelSet) -> dict[str, Any]:
        """The fields that say whose result this is, and on which levels."""
        return {
            "run": self.run,
            "checkpoint": str(self.path),
            "update": self.checkpoint.update,
            "levels": levels.name,
            **levels.env.as_dict(),
        }


def open_targets(
    given: Mapping[str, Any],
    outputs: Mapping[str, str | None],
    levels: Mapping[str, int] | None = None,
) -> list[EvalTarget]:
    """Read the checkpoints, and make sure that the `outputs`, by flag, can be written.

    `levels` is the range to play in place of the run's, as far as the flags leave it open.
    """
    which = AgentConfig.pick(given).checkpoint
    refuse_absent_gpu(ComputeConfig.pick(given).device)
    UserCode(given).check()
    targets: list[EvalTarget] = []
    for run in given["paths"]:
        found = [
            _target(run, path, checkpoint, given, levels or {})
            for path, checkpoint in find_checkpoints(Path(run).expanduser(), which, say)
        ]
        targets += reversed(found)
    check_outputs(outputs, {target.path: "a checkpoint" for target in targets})
    if "network" in given and all(s.checkpoint.network.trunk != CUSTOM for s in targets):
        raise UsageError(f"--network {given['network']} is not needed: the checkpoint has its own")
    assumed = [s for s in targets if _is_unknown(s.checkpoint) and s.env.is_procgen]
    if assumed and "distribution_mode" not in given:
        say(
            f"the checkpoint records no mode: assuming {EnvConfig.distribution_mode} "
            "(--distribution_mode chooses another)"
        )
    return targets


def _is_unknown(checkpoint: Checkpoint) -> bool:
    return "env_name" not in checkpoint.settings


def _target(
    run: str,
    path: Path,
    checkpoint: Checkpoint,
    given: Mapping[str, Any],
    levels: Mapping[str, int],
) -> EvalTarget:
    require_trunk(path, checkpoint.network, UserCode(given))
    trained_with = checkpoint.settings.get("network")
    if code_in(trained_with) and given.get("network", trained_with) != trained_with:
        say(f"warning: {path} was trained with --network {trained_with}, not {given['network']}")
    UserCode(given).require_named_again(path, checkpoint.settings, "env_name")
    if _is_unknown(checkpoint) and "env_name" not in given:
        raise UsageError(
            f"{path} does not record its game: give --env_name, and --distribution_mode unless "
            f"it is {EnvConfig.distribution_mode}"
        )
    env, seen = _played_env(checkpoint.settings, given, levels), None
    checkpoint.network.require_spaces(spaces_of(env), path)
    if not _is_unknown(checkpoint):
        trained = EnvConfig.pick(checkpoint.settings)
        same_mode = env.distribution_mode == trained.distribution_mode
        seen = trained.levels if same_mode and set(env.games) <= set(trained.games) else None

    sets, no_gap = [LevelSet("chosen", env)], None
    if levels or any(flag in given for flag in _LEVEL_FLAGS):
        no_gap = "one range of levels was chosen"
    elif _is_unknown(checkpoint):
        no_gap = "the checkpoint does not record its training levels"
    elif seen is None:
        no_gap = "it was trained on another game or mode"
    else:
        sets = level_sets(env)
        if env.distribution_mode == "exploration":
            no_gap = "exploration mode has one fixed level"
        elif len(sets) == 1:
            no_gap = "it was trained on unlimited levels, so none is held out"
    light = replace(checkpoint, optimizer=None, progress=None)
    return EvalTarget(run, path, light, env, seen, sets, no_gap)


def _played_env(
    stored: Mapping[str, Any], given: Mapping[str, Any], levels: Mapping[str, int]
) -> EnvConfig:
    inherited = {name: value for name, value in stored.items() if name not in _LEVEL_FLAGS}
    fixed_level = {**stored, **given}.get("distribution_mode") == "exploration"
    if not fixed_level and given.get("num_levels") != 0:
        inherited |= levels or (stored if stored.get("num_levels") else {})
    env = EnvConfig.pick({**inherited, **given})
    if env.start_level and not env.num_levels:  # Procgen would ignore the start
        return env.on_levels(env.start_level, LEVEL_LIMIT - env.start_level)
    return env
