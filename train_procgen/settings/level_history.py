"""Which levels a set of weights has ever been trained on, and so which are unseen.

A history has one entry for each range of levels that the weights have trained on, in this run or
in the ones that it was started from. An entry of None stands for training on unknown levels.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from train_procgen.settings.environment import EnvConfig
from train_procgen.settings.games import LEVEL_LIMIT

History = list[dict[str, Any] | None]


def extended(history: History, runs: Iterable[Mapping[str, Any]]) -> History:
    """Add the settings of more training. Those without an `env_name` count as unknown levels."""
    result = list(history)
    for settings in runs:
        entry = EnvConfig.pick(settings).as_dict() if "env_name" in settings else None
        if entry not in result:
            result.append(entry)
    return result


def seen_ranges(history: History, env: EnvConfig) -> list[range]:
    """The known ranges of level seeds that were trained on in any of `env`'s games, in its mode."""
    return [each.levels for each in _training_on(history, env)]


def has_left_its_ranges(history: History, env: EnvConfig) -> bool:
    """Whether training went on from its own levels to others, as sequential levels do."""
    return any(each.use_sequential_levels for each in _training_on(history, env))


def has_other_layouts(history: History, env: EnvConfig) -> bool:
    """Whether training saw layouts besides those that `env` gives to the seeds of its ranges."""
    known = (EnvConfig.pick(entry) for entry in history if entry)
    same_game = (its for its in known if {*its.games} & {*env.games})
    return has_left_its_ranges(history, env) or any(map(env.changes_levels_of, same_game))


def is_held_out(history: History, env: EnvConfig, only: Sequence[int] = ()) -> bool | None:
    """Whether the weights trained on none of `env`'s levels, or of `only`. None if not known."""
    played = [range(level, level + 1) for level in only] or [env.levels]
    seen = seen_ranges(history, env)
    if any(a.start < b.stop and b.start < a.stop for a in played for b in seen):
        return False
    return None if None in history or has_left_its_ranges(history, env) else True


def _training_on(history: History, env: EnvConfig) -> list[EnvConfig]:
    """The known entries that share a game with `env`, in its mode."""

    def mode(config: EnvConfig) -> str:
        return config.on_levels(0, 0).distribution_mode  # exploration mode is a level of hard mode

    known = [EnvConfig.pick(entry) for entry in history if entry]
    return [its for its in known if mode(its) == mode(env) and {*its.games} & {*env.games}]


def largest_range_outside(ranges: Iterable[range]) -> range:
    """The longest run of level seeds that none of `ranges` touches. It may be empty."""
    free, start = [], 0
    for seen in sorted(ranges, key=lambda each: each.start):
        free.append(range(start, seen.start))
        start = max(start, seen.stop)
    return max(range(start, LEVEL_LIMIT), *free, range(0), key=len)


def why_none_is_unseen(history: History, env: EnvConfig) -> str | None:
    """The reason why no levels of `env` are known to be unseen, or None if some are."""
    if history == [None]:
        return "it was trained on levels that are not recorded"
    if not largest_range_outside([env.levels]):
        return "it was trained on unlimited levels, so none is held out"
    if not largest_range_outside([env.levels, *seen_ranges(history, env)]):
        return "it started from weights that were trained on unlimited levels, so none is held out"
    if None in history:
        return "its weights were also trained on levels that are not recorded"
    return None
