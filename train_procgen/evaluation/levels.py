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


@dataclass(frozen=True)
class LevelSet:
    """`name` is "train", "test" (unseen), "other" (not known to be unseen), "all" or "chosen"."""

    name: str
    env: EnvConfig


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
        return [LevelSet("all", env)]
    unseen = largest_range_outside([env.levels, *seen_ranges(history, env)])
    others = unseen or largest_range_outside([env.levels])
    name = "other" if why_none_is_unseen(history, env) else "test"
    return [LevelSet("train", env), LevelSet(name, env.on_levels(others.start, len(others)))]


def plan_episodes(levels: LevelSet, count: int, seed: int) -> list[Task]:
    """Plan episodes so that no level is played again before all have been played.

    Several games take turns, and each covers the levels on its own.
    """
    env, seeds = levels.env, levels.env.levels
    rng = random_stream(seed, "episodes", seeds.start, len(seeds))
    orders = []
    for turn in range(len(env.games)):
        rounds, rest = divmod(len(range(turn, count, len(env.games))), len(seeds))
        extra = rng.choice(len(seeds), rest, replace=False)
        orders.append(iter([*np.arange(rounds * len(seeds)) % len(seeds), *extra]))
    turns = np.arange(count) % len(env.games)
    return [
        Task(env, env.games[turn], seeds[next(orders[turn])], int(rng.integers(2**63)), index)
        for index, turn in enumerate(turns)
    ]
