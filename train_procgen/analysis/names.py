"""Names each group by its label, or else by what sets it apart from the other groups."""

import re
from collections.abc import Iterable
from itertools import takewhile
from typing import Any

from train_procgen.analysis.frame import Description, spell
from train_procgen.settings.environment import EnvConfig

Setup = dict[str, Any]
CODE_OF = "code of "  # in the name of a setup's entry that is a fingerprint of the user's code
_ALGORITHMS = {"ppo2": "PPO", "ppg": "PPG", "daac": "DAAC", "idaac": "IDAAC"}
_OF_A_METHOD = ("addon", "curriculum", "regularizer", "policy_loss")  # with these it is not plain
_OTHERS_DEFAULTS = {
    "distribution_mode": EnvConfig.distribution_mode,
    "num_levels": EnvConfig.num_levels,
    "use_sequential_levels": False,
    "curriculum": "uniform",
}


def name_groups(firsts: list[Description]) -> list[str]:
    """Name each group, given its first run, so that no two have the same name."""
    paths = _without_common_part([str(run.title) for run in firsts if run.kind == "other"])
    names = []
    for run in firsts:
        peers = [peer.setup for peer in firsts if (peer.kind, peer.title) == (run.kind, run.title)]
        title = paths[str(run.title)] if run.kind == "other" else run.title
        names.append(", ".join(filter(None, [title, *_what_sets_apart(run, peers)])))
    return [
        f"{name} ({names[: index + 1].count(name)})" if names.count(name) > 1 else name
        for index, name in enumerate(names)
    ]


def differing(setup: Setup, peers: Iterable[Setup]) -> list[str]:
    """The settings in which some peer differs. A peer that lacks a user's option does not count."""
    names = [name for name in setup if any(p.get(name, setup[name]) != setup[name] for p in peers)]
    return names + [n for n in EnvConfig.names() if n in setup and any(n not in p for p in peers)]


def _what_sets_apart(run: Description, peers: list[Setup]) -> list[str]:
    """The settings that differ from the peers', and if possible only those the user chose."""
    setup, *peers = (_with_versions(each, peers) for each in (run.setup, *peers))
    names = list(dict.fromkeys(differing(setup, peers)))
    defaults = run.defaults if run.kind == "own" else _OTHERS_DEFAULTS
    is_chosen = {name for name in setup if setup[name] != defaults.get(name)}
    chosen = [name for name in names if name in is_chosen and name != "algorithm"]
    if "algorithm" in names or not (run.title or chosen or 0 < len(names) < 3):
        shared = [] if run.title or chosen else [n for n in _OF_A_METHOD if n in is_chosen]
        is_implied = chosen and setup["algorithm"] == "ppo2"
        chosen = chosen if is_implied else ["algorithm", *shared, *chosen]
    if not chosen and len(names) > 2:
        return ["defaults"]
    return [_in_words(name, setup[name]) for name in chosen or names]


def _with_versions(setup: Setup, peers: list[Setup]) -> Setup:
    """An older run may use the same code as a peer, and have no fingerprint of it."""
    used, names = str(list(setup.values())), (n for peer in peers for n in peer if CODE_OF in n)
    return setup | {n: "unknown" for n in names if n not in setup and n.split(CODE_OF)[1] in used}


def _in_words(name: str, value: Any) -> str:
    if name == "algorithm":
        return _ALGORITHMS.get(value, str(value))
    if CODE_OF in name:
        return f"{name.replace(CODE_OF, '')} version {value}"
    return f"{name} {spell(value)}"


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
