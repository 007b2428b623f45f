"""Sorts runs into groups of seeds, and names each group by its label or by what sets it apart."""

import json
import logging
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from itertools import takewhile
from typing import Any

import numpy as np
import pandas
from pandas import DataFrame

from train_procgen.analysis.frame import Description, Runs, select
from train_procgen.analysis.own_runs import one_per_seed
from train_procgen.analysis.published import paper_experiment
from train_procgen.errors import UsageError
from train_procgen.settings.environment import EnvConfig
from train_procgen.settings.games import scoring_mode

log = logging.getLogger(__name__)

Setup = dict[str, Any]
Groups = dict[str, Runs]  # by the group's name, in order of game and run
# These settings decide how a run is scored, so even --group keeps their values apart.
_SCORING = {
    "distribution_mode": None,
    "num_levels": None,
    "use_sequential_levels": False,
    "curriculum": "uniform",
}
_DEFAULTS = _SCORING | {
    "distribution_mode": EnvConfig.distribution_mode,
    "num_levels": EnvConfig.num_levels,
}


def group_runs(runs: Runs, named: Sequence[str], order: Sequence[str] = ()) -> Groups:
    """Group the runs, and leave out those that are copies of others.

    `named` holds the user's own groups as NAME=PATTERN, which come first. Groups whose labels are
    in `order` are sorted by it.
    """
    by_key: dict[str, Runs] = defaultdict(dict)
    for run, rows in _with_named_groups(runs, named).items():
        by_key[_key(run, run.setup)][run] = rows
    # One game's weights, fine-tuned on that game and on others, are one method.
    for key, members in list(by_key.items()):
        [other, *more] = {_key(run, run.transfer_setup or run.setup) for run in members}
        if not more and other != key and other in by_key:
            by_key[other] |= by_key.pop(key)

    firsts = [next(iter(members)) for members in by_key.values()]
    places = [order.index(run.method) if run.method in order else len(order) for run in firsts]
    groups = sorted(zip(places, _names(firsts), by_key.values(), strict=True), key=lambda g: g[0])
    return {name: _seeds(members) for _, name, members in groups}


def join_groups(groups: Groups) -> DataFrame:
    """Make the one frame of all runs' rows, each with the columns that say whose it is."""
    about = [
        {
            "group": group,
            "game": run.game,
            "run": run.name,
            "seed": run.seed,
            "method": run.method,
            "scoring_mode": scoring_mode(run.setup),
            "num_levels": run.setup.get("num_levels"),
            "published": run.kind == "published",
        }
        for group, runs in groups.items()
        for run in runs
    ]
    by_run = [rows for runs in groups.values() for rows in runs.values()]
    rows = pandas.concat(by_run, keys=range(len(by_run))).droplevel(1)
    rows = rows.join(DataFrame(about, dtype=object).astype({"published": bool}))
    return rows.reset_index(drop=True)


def _key(run: Description, setup: Setup) -> str:
    return json.dumps([run.kind, run.title, setup], sort_keys=True)


def _with_named_groups(runs: Runs, named: Sequence[str]) -> Runs:
    """Give the runs that match a pattern its name, and only the settings that decide scoring."""
    left, renamed = dict(runs), {}
    for name, _, pattern in (each.partition("=") for each in named):
        expression = re.compile(".*".join(map(re.escape, pattern.split("*"))))
        members = [r for r in left if r.kind != "published" and expression.search(f"{r.name}/")]
        if not members:
            raise UsageError(
                f"--group {name}={pattern} matches no run that is not yet in a group. A run's path "
                f"looks like {next(iter(runs)).name}"
            )
        setups = [run.setup for run in members if run.kind == "own"]
        if differing := dict.fromkeys(n for setup in setups for n in _differing(setup, setups)):
            log.warning(f"the runs of {name} differ in {', '.join(differing)}")
        for run in members:
            setup = {key: run.setup.get(key, usual) for key, usual in _SCORING.items()}
            member = replace(run, kind="named", title=name, setup=setup, transfer_setup=None)
            renamed[member] = left.pop(run)
    return renamed | left


def _seeds(members: Runs) -> Runs:
    """Sort a group's runs by game and name. Of copies of one run, the longest is kept."""
    longest_first = sorted(members, key=lambda run: -members[run].steps.to_numpy().max(initial=0))
    seeds = []
    for game in sorted({run.game for run in members}):
        kept: list[Description] = []
        for run in one_per_seed([run for run in longest_first if run.game == game]):
            twins = (other for other in kept if _is_a_copy(members[run], members[other]))
            if run.seed is None and (twin := next(twins, None)):
                log.warning(f"leaving out {run.name}: its returns are a copy of {twin.name}'s")
            else:
                kept.append(run)
        if len(kept) > 1 and kept[0].kind == "other" and not paper_experiment(kept[0].setup):
            log.info(f"taken for seeds of one experiment: {', '.join(run.name for run in kept)}")
        seeds += sorted(kept, key=lambda run: run.name)
    return {run: members[run] for run in seeds}


def _is_a_copy(rows: DataFrame, longer: DataFrame) -> bool:
    """Whether a run that records no seed repeats another. Ten returns do not repeat by chance."""
    if rows.empty:
        return False
    source, split = rows.source.iloc[0], rows.split.iloc[0]
    returns, others = (select(each, source, split).value for each in (rows, longer))
    return bool(returns.nunique() >= 10) and np.array_equal(returns, others.head(len(returns)))


def _names(firsts: list[Description]) -> list[str]:
    """Name each group, given its first run, so that no two have the same name."""
    paths = _without_common_part([str(run.title) for run in firsts if run.kind == "other"])
    names = []
    for run in firsts:
        peers = [peer.setup for peer in firsts if (peer.kind, peer.title) == (run.kind, run.title)]
        title = paths[str(run.title)] if run.kind == "other" else run.title
        parts = filter(None, [title, *_what_sets_apart(run, peers)])
        names.append(", ".join(parts) or "train-procgen")
    return [
        f"{name} ({names[: index + 1].count(name)})" if names.count(name) > 1 else name
        for index, name in enumerate(names)
    ]


def _what_sets_apart(run: Description, peers: list[Setup]) -> list[str]:
    """The settings that differ from the peers', and if possible only those the user chose."""
    differing = list(dict.fromkeys(_differing(run.setup, peers)))
    defaults = run.defaults if run.kind == "own" else _DEFAULTS
    chosen = [name for name in differing if run.setup[name] != defaults.get(name)]
    if not chosen and "algorithm" in differing:
        chosen = ["algorithm"]
    if not chosen and len(differing) > 2:
        return ["defaults"]
    return [f"{name} {_spell(run.setup[name])}" for name in chosen or differing]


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


def _differing(setup: Setup, peers: list[Setup]) -> list[str]:
    """The settings in which some peer differs. A peer that lacks a user's option does not count."""
    names = [name for name in setup if any(p.get(name, setup[name]) != setup[name] for p in peers)]
    return names + [n for n in EnvConfig.names() if n in setup and any(n not in p for p in peers)]


def _spell(value: Any) -> str:
    if isinstance(value, list | tuple):
        return " ".join(map(_spell, value))
    if isinstance(value, float):
        return f"{value:.12g}"
    return str(value).lower() if value is None or isinstance(value, bool) else str(value)
