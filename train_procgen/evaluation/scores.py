"""Means with 95% t intervals. A figure that needs more observations than there are is None."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from scipy.special import stdtrit

from train_procgen.envs.layouts import repeats
from train_procgen.evaluation.episodes import Episode
from train_procgen.settings.environment import EnvConfig
from train_procgen.settings.games import normalized_return, scoring_mode
from train_procgen.settings.level_history import History, has_other_layouts, seen_ranges

Sample = tuple[float, Sequence[float]]  # the weight of its mean, and its values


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
    return _weighted([(1, values)])


def paired_difference(first: Sequence[Episode], second: Sequence[Episode]) -> Estimate:
    """The mean of `first` minus that of `second`, which played the same planned episodes."""
    pairs = zip(first, second, strict=True)
    return _weighted(_by_game([replace(a, total=a.total - b.total) for a, b in pairs]))


def difference(first: Sequence[Episode], second: Sequence[Episode]) -> Estimate:
    """The mean return of `first` minus that of `second`, for independent episodes."""
    return _weighted([*_by_game(first), *((-weight, its) for weight, its in _by_game(second))])


def mean_over_games(episodes: Sequence[Episode], measure: Callable[[Episode], Any]) -> float:
    """The mean of a measure of episodes. Every game weighs the same, however many it has."""
    return float(sum(weight * np.mean(values) for weight, values in _by_game(episodes, measure)))


def score(episodes: Sequence[Episode], env: EnvConfig) -> Score:
    returns, mode = [episode.total for episode in episodes], scoring_mode(vars(env))

    def normalized(episode: Episode) -> float | None:
        return normalized_return(episode.game, mode, episode.total)

    has_wins = any(episode.won is not None for episode in episodes)
    has_range = None not in map(normalized, episodes)
    return Score(
        len(episodes),
        *_weighted(_by_game(episodes)),
        std_return=float(np.std(returns, ddof=1)) if len(returns) > 1 else None,
        mean_length=mean_over_games(episodes, lambda episode: episode.length),
        win_rate=mean_over_games(episodes, lambda e: e.won is True) if has_wins else None,
        normalized_return=mean_over_games(episodes, normalized) if has_range else None,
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


def _by_game(
    episodes: Sequence[Episode], measure: Callable[[Episode], Any] = lambda episode: episode.total
) -> list[Sample]:
    games = dict.fromkeys(episode.game for episode in episodes)
    return [(1 / len(games), [measure(e) for e in episodes if e.game == game]) for game in games]


def _weighted(samples: Sequence[Sample]) -> Estimate:
    """The weighted sum of the means of independent samples, with Welch's interval."""
    mean = float(sum(weight * np.mean(values) for weight, values in samples))
    if (sizes := np.array([len(values) for _, values in samples])).min() < 2:
        return Estimate(mean, None, None)
    errors = np.array([weight**2 * np.var(values, ddof=1) for weight, values in samples]) / sizes
    freedom = errors.sum() ** 2 / (errors**2 / (sizes - 1)).sum() if errors.any() else 1
    half = float(stdtrit(freedom, 0.975) * errors.sum() ** 0.5)
    return Estimate(mean, mean - half, mean + half)
