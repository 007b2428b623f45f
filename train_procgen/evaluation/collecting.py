"""Collects a dataset of whole episodes.

The seed fixes an endless sequence of episodes, in which the checkpoints take turns. A dataset is
the shortest beginning of that sequence that has enough steps. So it does not favour short episodes,
and it is the same on any number of ranks, and whether or not the command was stopped.
"""

import hashlib
import logging
import math
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

from train_procgen.errors import UsageError
from train_procgen.evaluation.actors import play_on_ranks
from train_procgen.evaluation.evaluator import Evaluator
from train_procgen.evaluation.levels import LevelSet, Task, plan_episodes
from train_procgen.evaluation.targets import Source, Target
from train_procgen.evaluation.trajectories import RecordingActor
from train_procgen.methods.parts import evaluation_addons
from train_procgen.settings.evaluation import CollectConfig
from train_procgen.settings.options import options_of
from train_procgen.settings.resolve import part_fields
from train_procgen.settings.user_code import UserCode
from train_procgen.storage.dataset import DatasetFolder
from train_procgen.storage.lookup import open_checkpoint
from train_procgen.storage.record import package_versions

log = logging.getLogger(__name__)
Known = dict[int, tuple[int, float]]  # each finished episode's length and return, by its number
_MOST_AT_ONCE = 4096  # episodes that are planned, or played, in one go
_USUAL_LENGTH = 1000  # of an episode, until one has ended


class _Prefix(NamedTuple):
    """The finished episodes from the first on, up to the one that completes the dataset."""

    episodes: int
    steps: int


def collect(evaluator: Evaluator, sources: Sequence[Source]) -> dict[str, Any]:
    """Do all of the collect command. All ranks call this, and get what dataset.json holds."""
    config, world = CollectConfig.pick(evaluator.given), evaluator.world
    if not (config.steps and config.output):
        raise UsageError("give the dataset's size with --steps, and its folder with --output")
    targets = evaluator.open(sources, {}, only=tuple(dict.fromkeys(config.levels or ())))
    if config.epsilon and any(target.network.continuous for target in targets):
        raise UsageError("--epsilon needs discrete actions")
    wrapping = evaluation_addons({}, UserCode(evaluator.given)).values()
    if taken := part_fields(list(wrapping)).keys() & CollectConfig.names():
        raise UsageError(f"--{min(taken)} is a flag of collect: rename your add-on's option")
    folder, wanted = DatasetFolder(Path(config.output)), config.steps
    description = world.from_root(lambda: _describe(targets, evaluator, config))
    with ExitStack() as stack:
        world.from_root(lambda: stack.enter_context(folder.claimed(description)))
        known = world.from_root(folder.episodes)
        with evaluator.progress("steps", wanted) as advance:
            while (prefix := _prefix(known, wanted)).steps < wanted:
                numbers = _next_episodes(known, prefix, wanted, world.size)
                known |= _play(evaluator, targets, numbers, folder, known, advance)
                if world.is_root and (steps := _prefix(known, wanted).steps) < wanted:
                    log.info(f"{steps:,} of {wanted:,} steps")
        returns = [known[number][1] for number in range(prefix.episodes)]
        description |= prefix._asdict() | {"mean_return": sum(returns) / len(returns)}
        if world.is_root:
            for surplus in (number for number in known if number >= prefix.episodes):
                folder.file(surplus).unlink(missing_ok=True)
            folder.describe(description)
    return description


def _describe(
    targets: Sequence[Target], evaluator: Evaluator, config: CollectConfig
) -> dict[str, Any]:
    """The "recipe" decides the episodes. The rest is for people."""
    protocol = {
        n: v for n, v in vars(evaluator.protocol).items() if n not in ("episodes", "game_options")
    }
    recipe = {
        "weights": list(map(_digest, targets)),
        "games": [target.level_sets[0].env.as_dict() for target in targets],
        "levels": config.levels,
        "epsilon": config.epsilon,
        **protocol,
        "addon_options": [
            {n: getattr(a, n) for a in evaluator.addons(t) for n in options_of(type(a))}
            for t in targets
        ],
        "addon_code": UserCode(evaluator.given).digests(),
    }
    return {
        "checkpoints": [{"path": str(target.path), "update": target.update} for target in targets],
        "recipe": recipe,
        "versions": package_versions(),
        "steps_asked": config.steps,
    }


def _digest(target: Target) -> str:
    weights = (target.checkpoint or open_checkpoint(target.path)).weights
    digest = hashlib.sha256()
    for name in sorted(weights):
        digest.update(weights[name].tobytes())
    return digest.hexdigest()[:16]


def _prefix(known: Known, wanted: int) -> _Prefix:
    episodes = steps = 0
    while steps < wanted and episodes in known:
        episodes, steps = episodes + 1, steps + known[episodes][0]
    return _Prefix(episodes, steps)


def _next_episodes(known: Known, prefix: _Prefix, wanted: int, ranks: int) -> list[int]:
    """The unplayed episodes that may be needed. A few too many cost less than one more round."""
    mean = sum(length for length, _ in known.values()) / len(known) if known else _USUAL_LENGTH
    likely = (wanted - prefix.steps) / mean
    spare = 2 * math.sqrt(likely + likely**2 / len(known)) if known else 0  # two standard errors
    count = min(max(math.ceil(likely + spare), ranks), max(64, 16 * len(known)), _MOST_AT_ONCE)
    return [n for n in range(prefix.episodes, prefix.episodes + count) if n not in known]


def _play(
    evaluator: Evaluator,
    targets: Sequence[Target],
    numbers: list[int],
    folder: DatasetFolder,
    known: Known,
    advance: Callable[[int, str], None],
) -> Known:
    world, epsilon, played = evaluator.world, CollectConfig.pick(evaluator.given).epsilon, Known()
    for turn, target in enumerate(targets):
        own = [number for number in numbers if number % len(targets) == turn]
        if not own:
            continue
        if not (loaded := next(evaluator.each([target]), None)):
            raise UsageError(f"{target.path} is gone, and the dataset needs it")
        tasks = [_task(target.level_sets[0], evaluator.config.seed, n, len(targets)) for n in own]
        how = loaded[1], evaluator.config, evaluator.addons(target)
        actor = RecordingActor(*how, lambda task: folder.file(task.index), epsilon)
        before = sum(length for length, _ in (known | played).values())

        def show(_: int, actor: RecordingActor = actor, before: int = before) -> None:
            advance(before + actor.steps * world.size, "")

        episodes = world.broadcast(play_on_ranks(world, tasks, actor, on_progress=show))
        played |= {n: (e.length, e.total) for n, e in zip(own, episodes, strict=True)}
    return played


def _task(levels: LevelSet, seed: int, number: int, agents: int) -> Task:
    """Each agent plays all levels in each round, or a sample of them if they are too many."""
    size = min(len(levels.only or levels.env.levels), _MOST_AT_ONCE) * len(levels.env.games)
    own, turn = divmod(number, agents)
    stream = replace(levels, stream=f"dataset {turn} {own // size}")
    return replace(_round(stream, size, seed)[own % size], index=number)


_round = lru_cache(maxsize=1)(plan_episodes)
