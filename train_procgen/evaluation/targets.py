"""Finds the checkpoints that a command should play, and the levels to play them on.

The root does this before TensorFlow loads, so that bad input is refused at once.
"""

import logging
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from train_procgen.errors import UsageError
from train_procgen.evaluation.levels import LevelSet, level_sets
from train_procgen.evaluation.request import LEVEL_FLAGS, played_env, require_fitting_addons
from train_procgen.methods.parts import evaluation_addons, make_evaluation_addons, wrapped_spaces
from train_procgen.networks.spec import CUSTOM, NetworkSpec
from train_procgen.settings.environment import EnvConfig
from train_procgen.settings.evaluation import AgentConfig
from train_procgen.settings.level_history import (
    History,
    has_left_its_ranges,
    is_held_out,
    why_none_is_unseen,
)
from train_procgen.settings.spec import RunSpec
from train_procgen.settings.user_code import UserCode, code_in
from train_procgen.storage.checkpoint import Checkpoint
from train_procgen.storage.code_copies import vouched_settings
from train_procgen.storage.lookup import find_checkpoints, runs_at
from train_procgen.storage.outputs import check_outputs
from train_procgen.storage.record import RunRecord, record_beside
from train_procgen.storage.weights import ASSUMED_NETWORK, is_network_assumed, with_trunk

log = logging.getLogger(__name__)
Source = str | os.PathLike[str] | Checkpoint  # a path, or the weights of a `Model`
_KEPT_IN_MEMORY = 8  # of each run's newest checkpoints, which a run that is going may soon prune
_MOST_KEPT = 64  # over all runs


@dataclass(frozen=True)
class Target:
    """One checkpoint to play."""

    run: str  # as the user named it
    path: Path
    update: int | None
    network: NetworkSpec
    settings: dict[str, Any]
    trained_on: History
    env: EnvConfig  # the run's, overridden by the flags
    level_sets: list[LevelSet]
    no_gap: str | None  # why no generalization gap can be reported
    checkpoint: Checkpoint | None  # None if it is to be read again when its turn comes
    record: RunRecord | None  # of the run folder that the checkpoint is in

    @property
    def spec(self) -> RunSpec:
        """The run as it was at this checkpoint, under the label that it has now."""
        if not self.record:
            return RunSpec.stored(self.settings)
        newer = {name: getattr(self.record.spec.config, name) for name in ("label", "origin")}
        stages = self.record.stages(self.update or 0)
        return RunSpec.stored(self.settings | newer, earlier_stages=stages)

    def identify(self, levels: LevelSet) -> dict[str, Any]:
        """The fields that say whose result this is, and on which levels."""
        whose = {"run": self.run, "checkpoint": str(self.path), "update": self.update}
        entry = whose | {"levels": levels.name, **levels.env.as_dict()}
        entry |= {"greedy": True} if self.network.greedy else {}
        if levels.name == "chosen":
            entry["held_out"] = is_held_out(self.trained_on, levels.env, levels.only)
        return entry

    @property
    def plays_its_own_game(self) -> bool:
        """Whether it plays the game, mode and levels that its run has."""
        return self.level_sets[0].name != "chosen" and self.env == EnvConfig.pick(self.settings)


def open_targets(
    sources: Sequence[Source],
    given: Mapping[str, Any],
    outputs: Mapping[str, str | None] | None = None,
    levels: Mapping[str, int] | None = None,
    only: tuple[int, ...] = (),
) -> list[Target]:
    """Read the checkpoints, and make sure that the `outputs`, by flag, can be written.

    `levels` is the range to play in place of the run's, as far as the flags leave it open.
    `only` are single levels to play instead.
    """
    code, config, targets = UserCode(given), AgentConfig.pick(given), list[Target]()
    code.require_findable()
    messages: list[tuple[int, str]] = []
    runs = [r for s in sources for r in ([s] if isinstance(s, Checkpoint) else runs_at(s))]
    for run in runs:
        if isinstance(run, Checkpoint):
            name, found = "model", iter([(Path("the model"), run)])
        else:
            name, found = run, find_checkpoints(Path(run), config.checkpoint)
        newest_first: list[Target] = []
        for path, stored in found:
            checkpoint = with_trunk(path, stored, code)
            target = _make_target(name, path, checkpoint, given, levels or {}, only)
            if not (config.accept_code_change or isinstance(run, Checkpoint)):
                _require_unchanged_code(target, checkpoint, code)
            if config.checkpoint == "best":
                _require_own_episodes(target, checkpoint, config.seed)
            if given.get("store"):
                _require_storable(target, checkpoint)
            has_room = len(newest_first) < _KEPT_IN_MEMORY and len(targets) < _MOST_KEPT
            newest_first.append(target if has_room else replace(target, checkpoint=None))
            messages += _assumptions(target, checkpoint, given)
        targets += reversed(newest_first)
    check_outputs(outputs or {}, {target.path: "a checkpoint" for target in targets})
    if config.network and all(target.network.trunk != CUSTOM for target in targets):
        raise UsageError(f"--network {config.network} is not needed: the checkpoint has its own")
    for level, message in dict.fromkeys(messages):
        log.log(level, message)
    return targets


def _make_target(
    run: str,
    path: Path,
    checkpoint: Checkpoint,
    given: Mapping[str, Any],
    levels: Mapping[str, int],
    only: tuple[int, ...],
) -> Target:
    code, history = UserCode(given), checkpoint.trained_on
    code.require_named_again(path, checkpoint.settings, "env_name")
    stored = _training_env(checkpoint, given)
    if not stored and "env_name" not in given:
        raise UsageError(
            f"{path} does not record one game: give --env_name, and --distribution_mode unless "
            f"it is {EnvConfig.distribution_mode}"
        )
    env, trained = played_env(stored, given, levels), EnvConfig.pick(stored)
    require_fitting_addons(path, checkpoint.settings, code)
    addons = make_evaluation_addons(checkpoint.settings, code, given)
    checkpoint.network.require_spaces(wrapped_spaces(env, addons), path)
    sets, no_gap = [LevelSet("chosen", env)], None
    if only:
        env = env.on_levels(min(only), max(only) - min(only) + 1)
        sets, no_gap = [LevelSet("chosen", env, only)], "the levels were chosen"
    elif levels or any(flag in given for flag in LEVEL_FLAGS):
        no_gap = "one range of levels was chosen"
    elif not stored:
        no_gap = "the checkpoint does not record one range of training levels"
    elif env.distribution_mode != trained.distribution_mode or {*env.games} - {*trained.games}:
        no_gap = "it was trained on another game or mode"
    else:
        sets, no_gap = level_sets(env, history), why_none_is_unseen(history, env)
        if env.distribution_mode == "exploration":
            no_gap = "exploration mode has one fixed level"
        elif has_left_its_ranges(history, env) or env.use_sequential_levels:
            no_gap = no_gap or "sequential levels lead on to levels outside the training range"
        elif env.changes_levels_of(trained):
            no_gap = no_gap or "with these options, its training seeds give other levels"
    facts = checkpoint.update, checkpoint.network, checkpoint.settings, history
    return Target(
        run, path, *facts, env, sets, no_gap, checkpoint.weights_only(), record_beside(path)
    )


def _require_unchanged_code(target: Target, checkpoint: Checkpoint, code: UserCode) -> None:
    """Only the code that plays matters: the network, the environment and evaluation's wrappers."""
    wrapping = [*evaluation_addons({}, code)]
    addons = [a for a in code.items("addon") if code_in(a)[0] in wrapping]
    playing = UserCode(code.given | {"addon": addons})
    playing.require_unchanged(target.run, vouched_settings(target.path, checkpoint, playing))


def _require_own_episodes(target: Target, checkpoint: Checkpoint, seed: int) -> None:
    if (checkpoint.best or {}).get("shares_episodes_with_seed") == seed:
        raise UsageError(
            f"the best checkpoint of {target.run} was chosen on the episodes of --seed {seed}, so "
            "it cannot be tested on them: pass another --seed"
        )


def _require_storable(target: Target, checkpoint: Checkpoint) -> None:
    folder, record = target.path.parent.parent, target.record
    if not record or target.update is None or record.disagreements(checkpoint):
        raise UsageError(f"--store needs a checkpoint in its own run folder, not {target.path}")
    if not record.spec.knows_game:
        raise UsageError(f"--store needs a run that records its game, unlike {folder}: use --json")
    if not os.access(folder, os.W_OK):
        raise UsageError(f"--store is not allowed: {folder} cannot be written")


def _training_env(checkpoint: Checkpoint, given: Mapping[str, Any]) -> Mapping[str, Any]:
    """The run's environment. If it had several, the one of the game that the user asks for."""
    if "env_name" in checkpoint.settings:
        return checkpoint.settings
    same_game = [e for e in checkpoint.trained_on if e and e["env_name"] == given.get("env_name")]
    return same_game[0] if len(same_game) == 1 else {}


def _assumptions(
    target: Target, checkpoint: Checkpoint, given: Mapping[str, Any]
) -> list[tuple[int, str]]:
    """What the user should be told before trusting this target's scores, with its log level."""
    code, remarks, warnings = UserCode(given), [], []
    if is_network_assumed(checkpoint):
        warnings.append(ASSUMED_NETWORK)
    for name in (name for name in code.names("addon") if name not in evaluation_addons({}, code)):
        remarks.append(f"{name} is for training only, so the episodes are played without it")
    former, now = code_in(target.settings.get("network")), code.names("network")
    if former and now and now != former:
        warnings.append(f"{target.run} was trained with --network {former[0]}, not {now[0]}")
    is_mode_known = _training_env(checkpoint, given) or "distribution_mode" in given
    if target.env.is_procgen and not is_mode_known:
        remarks.append(
            f"the checkpoint records no mode: assuming {EnvConfig.distribution_mode} "
            "(--distribution_mode chooses another)"
        )
    if target.record and (found := target.record.disagreements(checkpoint)):
        warnings.append(f"{target.path} disagrees with its config.json on {', '.join(found)}")
    return [*((logging.INFO, r) for r in remarks), *((logging.WARNING, w) for w in warnings)]
