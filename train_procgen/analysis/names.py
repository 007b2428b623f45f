"""Names each group by its label, or else by what sets it apart from the other groups."""

import re
from collections.abc import Sequence
from itertools import takewhile
from typing import Any

from train_procgen.analysis.frame import Description
from train_procgen.settings.environment import EnvConfig
from train_procgen.settings.identity import Facts, Setup, Weights
from train_procgen.settings.kinds import spell

_ALGORITHMS = {"ppo2": "PPO", "ppg": "PPG", "daac": "DAAC", "idaac": "IDAAC"}
_OF_A_METHOD = ("addon", "curriculum", "regularizer", "policy_loss")  # with these it is not plain
_OTHERS_DEFAULTS = {
    "distribution_mode": EnvConfig.distribution_mode,
    "num_levels": None,
    "use_sequential_levels": False,
    "curriculum": "uniform",
}


def name_groups(firsts: list[Description]) -> list[str]:
    """Name each group, given its first run, so that no two have the same name."""
    paths = _without_common_part([str(run.label) for run in firsts if run.kind == "other"])
    names = []
    for run in firsts:
        peers = [peer.setup for peer in firsts if (peer.kind, peer.label) == (run.kind, run.label)]
        title = paths[str(run.label)] if run.kind == "other" else run.label
        names.append(", ".join(filter(None, [title, *_what_sets_apart(run, peers)])))
    return [
        f"{name} ({names[: index + 1].count(name)})" if names.count(name) > 1 else name
        for index, name in enumerate(names)
    ]


def differing(setup: Facts, peers: Sequence[Facts]) -> list[str]:
    """The settings in which some peer differs. A peer that lacks a user's option does not count."""
    names = [name for name in setup if any(p.get(name, setup[name]) != setup[name] for p in peers)]
    return names + [n for n in EnvConfig.names() if n in setup and any(n not in p for p in peers)]


def _what_sets_apart(run: Description, peers: list[Setup]) -> list[str]:
    """What differs from the peers, and of the settings if possible only those the user chose."""
    setup, versions = run.setup.settings, run.setup.versions
    changed = differing(versions, [peer.versions for peer in peers])
    others = [f"{name} version {versions[name] or 'unknown'}" for name in changed]
    if run.setup.start and any(peer.start != run.setup.start for peer in peers):
        others.append(_start_in_words(run.setup.start, peers))
    names = list(dict.fromkeys(differing(setup, [peer.settings for peer in peers])))
    defaults = run.defaults if run.kind == "own" else _OTHERS_DEFAULTS
    is_chosen = {name for name in setup if setup[name] != defaults.get(name)}
    chosen = [name for name in names if name in is_chosen and name != "algorithm"]
    is_named = bool(run.label or chosen or others)
    if "algorithm" in names or not (is_named or 0 < len(names) < 3):
        shared = [] if is_named else [name for name in _OF_A_METHOD if name in is_chosen]
        is_implied = (chosen or others) and setup["algorithm"] == "ppo2"
        chosen = chosen if is_implied else ["algorithm", *shared, *chosen]
    if not (chosen or others):
        chosen = names if len(names) < 3 else []
        others = [] if len(names) < 3 else ["defaults"]
    return [*(_in_words(name, setup[name]) for name in chosen), *others]


def _start_in_words(start: Weights | str, peers: list[Setup]) -> str:
    """Name only the last link of a chain of runs, with what sets it apart from its like."""
    words = f"started from {start}"
    if isinstance(start, str):
        return words
    starts = [peer.start for peer in peers if isinstance(peer.start, Weights)]
    alike = [s.setup.settings for s in starts if (s.game, s.update) == (start.game, start.update)]
    own = start.setup.settings
    apart = ", ".join(_in_words(name, own[name]) for name in differing(own, alike)[:3])
    return f"{words} ({apart})" if apart else words


def _in_words(name: str, value: Any) -> str:
    return _ALGORITHMS.get(value, str(value)) if name == "algorithm" else f"{name} {spell(value)}"


def _without_common_part(paths: list[str]) -> dict[str, str]:
    """Drop the words that all paths begin or end with, but keep the word before a number."""
    words = {path: re.findall(r"[^-_/ ]+|.", path) for path in paths}

    def shared(lists: list[list[str]]) -> int:
        return len(list(takewhile(lambda same: len(set(same)) == 1, zip(*lists, strict=False))))

    start = shared(list(words.values()))
    end = shared([each[start:][::-1] for each in words.values()])
    if any(each[start : start + 1] and each[start][0].isdigit() for each in words.values()):
        start = max(0, start - 2)
    short = {path: "".join(each[start : len(each) - end]) for path, each in words.items()}
    return short if all(short.values()) and len(short) > 1 else {path: path for path in paths}
