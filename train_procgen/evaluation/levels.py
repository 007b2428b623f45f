"""Chooses the levels to play. Every episode is planned before the first one starts."""

from dataclasses import dataclass, replace

import numpy as np

from train_procgen.runtime.seeds import random_stream
from train_procgen.settings.environment import EnvConfig
from train_procgen.settings.games import LEVEL_LIMIT
from train_procgen.settings.level_history import (
    History,
    largest_range_outside,
    seen_ranges,
    why_none_is_unseen,
)

_VALIDATION_LEVELS = 10_000


@dataclass(frozen=True)
class LevelSet:
    """Levels to play: those of `env`, or `only` a few of them.

    `name` is "train", "test" (outside the training levels), "other" (not known to be outside
    them), "all" or "chosen".
    """

    name: str
    env: EnvConfig
    only: tuple[int, ...] = ()
    reserved: range = range(0)  # the end of the range, which is left to validation
    stream: str = "episodes"  # names the random numbers that choose the levels and the actions


@dataclass(frozen=True)
class Task:
    """One episode to play."""

    env: EnvConfig  # of the whole set
    game: str
    level: int
    seed: int
    index: int  # among the set's episodes

    def single_level(self) -> EnvConfig:
        return replace(self.env.on_levels(self.level, 1), env_name=self.game)


def level_sets(trained_on: EnvConfig, history: History) -> list[LevelSet]:
    """The run's training levels and, unless they are all there is, a range outside them.

    That range avoids all levels in the weights' `history`, if any does.
    """
    env = EnvConfig.pick(vars(trained_on))
    if env.distribution_mode == "exploration":
        return [LevelSet("train", env)]
    if len(env.levels) == LEVEL_LIMIT:
        return [_with_reserve("all", env)]
    unseen = largest_range_outside([env.levels, *seen_ranges(history, env)])
    others = unseen or largest_range_outside([env.levels])
    name = "other" if why_none_is_unseen(history, env) else "test"
    return [LevelSet("train", env), _with_reserve(name, env.on_levels(others.start, len(others)))]


def validation_sets(trained_on: EnvConfig, history: History) -> list[LevelSet]:
    """The sets on which training chooses its best checkpoint.

    No test plays their held-out levels or uses their random numbers, so a test of that checkpoint
    is not biased by the choice.
    """
    sets = []
    for levels in level_sets(trained_on, history):
        own = levels.reserved
        env = levels.env.on_levels(own.start, len(own)) if own else levels.env
        sets.append(LevelSet(levels.name, env, stream="validation"))
    return sets


def plan_episodes(levels: LevelSet, count: int, seed: int) -> list[Task]:
    """Plan episodes so that no level is played again before all have been played.

    Several games take turns, and each covers the levels on its own.
    """
    env, seeds = levels.env, levels.only or levels.env.levels
    rng = random_stream(seed, levels.stream, seeds[0], len(seeds))
    orders = []
    for turn in range(len(env.games)):
        rounds, rest = divmod(len(range(turn, count, len(env.games))), len(seeds))
        extra = rng.choice(len(seeds), rest, replace=False)
        orders.append(iter([*np.arange(rounds * len(seeds)) % len(seeds), *extra]))
    tasks = []
    for index in range(count):
        turn = index % len(env.games)
        level = seeds[next(orders[turn])]
        level -= len(levels.reserved) if level in levels.reserved else 0
        tasks.append(Task(env, env.games[turn], level, int(rng.integers(2**63)), index))
    return tasks


def _with_reserve(name: str, env: EnvConfig) -> LevelSet:
    count = min(_VALIDATION_LEVELS, len(env.levels) // 2)
    return LevelSet(name, env, reserved=range(env.levels.stop - count, env.levels.stop))
