"""Means with 95% t intervals. A figure that needs more observations than there are is None."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from scipy.special import stdtrit

from train_procgen.envs.layouts import repeats
from train_procgen.evaluation.episodes import Episode
from train_procgen.settings.environment import EnvConfig
from train_procgen.settings.games import normalized_return, scoring_mode
from train_procgen.settings.level_history import History, has_other_layouts, seen_ranges


class Estimate(NamedTuple):
    mean: float
    ci_low: float | None
    ci_high: float | None


@dataclass(frozen=True)
class Score:
    episodes: int
    mean_return: float
    ci_low: float | None
    ci_high: float | None
    std_return: float | None
    mean_length: float
    win_rate: float | None
    normalized_return: float | None
    capped_episodes: int  # those that were cut off before their end


def estimate(values: Sequence[float]) -> Estimate:
    """The mean of independent values."""
    mean = float(np.mean(values))
    if len(values) < 2:
        return Estimate(mean, None, None)
    return _around(mean, _squared_error(values), len(values) - 1)


def difference(first: Sequence[float], second: Sequence[float]) -> Estimate:
    """The mean of `first` minus that of `second`, for independent samples: Welch's interval."""
    mean = float(np.mean(first) - np.mean(second))
    if min(len(first), len(second)) < 2:
        return Estimate(mean, None, None)
    a, b = _squared_error(first), _squared_error(second)
    freedom = (a + b) ** 2 / (a**2 / (len(first) - 1) + b**2 / (len(second) - 1)) if a + b else 1
    return _around(mean, a + b, freedom)


def paired_difference(first: Sequence[float], second: Sequence[float]) -> Estimate:
    return estimate([a - b for a, b in zip(first, second, strict=True)])


def returns_of(episodes: Sequence[Episode]) -> list[float]:
    return [episode.total for episode in episodes]


def score(episodes: Sequence[Episode], env: EnvConfig) -> Score:
    returns, mode = returns_of(episodes), scoring_mode(vars(env))
    normalized = [normalized_return(episode.game, mode, episode.total) for episode in episodes]
    wins = [episode.won for episode in episodes]
    return Score(
        len(episodes),
        *estimate(returns),
        std_return=float(np.std(returns, ddof=1)) if len(returns) > 1 else None,
        mean_length=float(np.mean([episode.length for episode in episodes])),
        win_rate=None if set(wins) == {None} else wins.count(True) / len(wins),
        normalized_return=None if None in normalized else float(np.mean(np.array(normalized))),
        capped_episodes=sum(episode.capped for episode in episodes),
    )


def mark_repeated_layouts(episodes: Sequence[Episode], env: EnvConfig, history: History) -> None:
    """Note in each episode whether its level has the layout of one that was trained on."""
    for game in env.games:
        own, single = [e for e in episodes if e.game == game], replace(env, env_name=game)
        if not has_other_layouts(history, single):
            found = repeats(game, [e.level for e in own], single, seen_ranges(history, single))
            for episode, is_repeat in zip(own, found or (), strict=False):
                episode.repeats_layout = is_repeat


def _squared_error(values: Sequence[float]) -> float:
    return float(np.var(values, ddof=1)) / len(values)


def _around(mean: float, squared_error: float, freedom: float) -> Estimate:
    half = float(stdtrit(freedom, 0.975) * squared_error**0.5)
    return Estimate(mean, mean - half, mean + half)
