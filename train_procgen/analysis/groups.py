"""Sorts runs into groups of seeds."""

import logging
import re
import shlex
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pandas
from pandas import DataFrame

from train_procgen.analysis.frame import TEST, TRAIN, Description, Runs, listed, name_runs, select
from train_procgen.analysis.names import differing, name_groups
from train_procgen.analysis.other_runs import GAME
from train_procgen.analysis.published import paper_experiment
from train_procgen.errors import UsageError
from train_procgen.settings.games import scoring_mode
from train_procgen.settings.identity import Setup, as_seeds

log = logging.getLogger(__name__)

Groups = dict[str, Runs]  # by the group's name, in order of game and run
# These settings decide how a run is scored, so even --group keeps their values apart.
_SCORING = {
    "distribution_mode": None,
    "num_levels": None,
    "use_sequential_levels": False,
    "curriculum": "uniform",
}
_LEVELS = ("distribution_mode", "num_levels", "start_level", "use_sequential_levels")
_NUMBERS = re.compile(r"\d+([-_:.T ]+\d+)*")


def group_runs(runs: Runs, named: Sequence[str], order: Sequence[str] = ()) -> Groups:
    """Group the runs, and leave out those that are copies of others.

    `named` holds the user's own groups as NAME=PATTERN, which come first. Groups whose labels are
    in `order` are sorted by it.
    """
    by_key: dict[object, Runs] = defaultdict(dict)
    for run, rows in _with_named_groups(runs, named).items():
        by_key[_key(run, run.setup)][run] = rows
    # One game's weights, fine-tuned on that game and on others, are one method.
    for key, members in list(by_key.items()):
        [other, *more] = {_key(run, run.setup_as_transfer) for run in members}
        if not more and other != key and other in by_key:
            by_key[other] |= by_key.pop(key)

    columns = _with_settings_by_game(list(by_key.values()))
    firsts = [_with_shared_setup(members) for members in columns]
    _suggest_groups(firsts)
    places = [order.index(run.method) if run.method in order else len(order) for run in firsts]
    groups = sorted(zip(places, name_groups(firsts), columns, strict=True), key=lambda g: g[0])
    return {name: _seeds(members) for _, name, members in groups}


def join_groups(groups: Groups) -> DataFrame:
    """Make the one frame of all runs' rows, each with the columns that say whose it is."""
    by_game = {group: ", ".join(_set_by_game(runs)) for group, runs in groups.items()}
    about = [
        {
            "group": group,
            "game": run.game,
            "run": run.name,
            "seed": run.seed,
            "method": run.method,
            "scoring_game": run.game,
            "scoring_mode": scoring_mode(run.setup.settings),
            "num_levels": run.setup.settings.get("num_levels"),
            "has_gap": not run.setup.ever("use_sequential_levels"),
            **{name: getattr(run, name) for name in ("trained_steps", "finished", "has_test")},
            "set_by_game": by_game[group],
            "published": run.kind == "published",
        }
        for group, runs in groups.items()
        for run in runs
    ]
    by_run = [rows for runs in groups.values() for rows in runs.values()]
    rows = pandas.concat(by_run, keys=range(len(by_run))).droplevel(1)
    types = dict.fromkeys(("published", "has_gap", "finished", "has_test"), bool)
    rows = rows.join(DataFrame(about, dtype=object).astype({**types, "trained_steps": float}))
    return rows.reset_index(drop=True)


def _key(run: Description, setup: Setup) -> object:
    return run.kind, run.label, setup.key


def _with_settings_by_game(groups: list[Runs]) -> list[Runs]:
    """Join the groups of one label and one set of levels, if each game is in only one of them."""
    alike: dict[object, list[Runs]] = defaultdict(list)
    for index, members in enumerate(groups):
        run = next(iter(members))
        key = run.label, *map(run.setup.settings.get, _LEVELS)
        alike[key if run.kind == "own" and run.label else index].append(members)
    joined = []
    for parts in alike.values():
        games = [game for part in parts for game in {run.game for run in part}]
        whole = {run: rows for part in parts for run, rows in part.items()}
        codes = [run.setup.code for run in whole]
        has_versions = any(differing(code, codes) for code in codes)
        joined += [whole] if len(games) == len(set(games)) and not has_versions else parts
    return joined


def _set_by_game(members: Runs) -> list[str]:
    """The settings that are not the same in all of a group's games."""
    setups = [run.setup for run in members]
    names = dict.fromkeys(name for setup in setups for name in setup.settings)
    varied = [
        n for n in names if any(s.settings.get(n) != setups[0].settings.get(n) for s in setups)
    ]
    starts = ([each.start for each in setups], [run.setup_as_transfer.start for run in members])
    has_one_start = any(each.count(each[0]) == len(each) for each in starts)
    return varied if has_one_start else [*varied, "load_path"]


def _with_shared_setup(members: Runs) -> Description:
    """The group's first run, without the settings that only its game has."""
    first, by_game = next(iter(members)), _set_by_game(members)
    shared = {name: value for name, value in first.setup.settings.items() if name not in by_game}
    return replace(first, setup=replace(first.setup, settings=shared))


def _suggest_groups(firsts: list[Description]) -> None:
    """Say how to join other programs' runs whose paths differ only in numbers."""
    alike: dict[tuple[str, str], list[Description]] = defaultdict(list)
    for run in (run for run in firsts if run.kind == "other"):
        alike[_NUMBERS.sub("*", str(run.label)), run.setup.key].append(run)
    for (title, _), runs in ((key, runs) for key, runs in alike.items() if len(runs) > 1):
        name = "-".join(re.findall(r"[^\W_]+", title)[-3:]) or "seeds"
        pattern = _NUMBERS.sub("*", GAME.sub("*", runs[0].name))
        log.info(
            f"{name_runs([run.name for run in runs])} are kept apart. If they are seeds of one "
            f"experiment, give --group {shlex.quote(f'{name}={pattern}')}"
        )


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
        own = [run.setup for run in members if run.kind == "own"]
        facts = [s.settings | s.code | {"load_path": s.start} for s in own]
        if names := [name for each in facts for name in differing(each, facts)]:
            log.warning(f"the runs of {name} differ in {listed(names)}")
        for run in members:
            setup = Setup({key: run.setup.settings.get(key, v) for key, v in _SCORING.items()})
            renamed[replace(run, kind="named", label=name, setup=setup)] = left.pop(run)
    return renamed | left


def _seeds(members: Runs) -> Runs:
    """Sort a group's runs by game and name. Of copies of one run, the longest is kept."""
    longest_first = sorted(members, key=lambda run: -members[run].steps.to_numpy().max(initial=0))
    seeds = []
    for game in sorted({run.game for run in members}):
        kept: list[Description] = []
        runs = [run for run in longest_first if run.game == game]
        _require_same_start([run for run in runs if run.logs and run.trained_steps is None])
        for run in as_seeds(runs, lambda run: (run.name, run)):
            twins = (other for other in kept if _is_a_copy(members[run], members[other]))
            if run.seed is None and (twin := next(twins, None)):
                log.warning(f"leaving out {run.name}: its returns are a copy of {twin.name}'s")
            else:
                kept.append(run)
        if len(kept) > 1 and kept[0].kind == "other" and not paper_experiment(kept[0].setup):
            log.info(f"taken for seeds of one experiment: {', '.join(run.name for run in kept)}")
        seeds += sorted(kept, key=lambda run: run.name)
    return {run: members[run] for run in seeds}


def _require_same_start(runs: list[Description]) -> None:
    """Refuse as seeds other programs' logs of which one starts later, as a resumed run's does.

    Logs with uneven rows, such as one per episode, start alike only to within a row or 1%.
    """
    mains = {run.name: run.logs.get(TRAIN) or run.logs[TEST] for run in runs}
    logged = {name: main.steps for name, main in mains.items() if len(main.steps)}
    if len(logged) < 2:
        return
    gaps = np.concatenate([np.diff(np.unique(steps)) for steps in logged.values()])
    end = max(steps[-1] for steps in logged.values())
    slack = max(min(gaps.max(), 10 * np.median(gaps)), end / 100) if len(set(gaps)) > 1 else 0
    first, *_, last = sorted(logged, key=lambda name: logged[name][0])
    if logged[last][0] - logged[first][0] > slack:
        raise UsageError(
            f"{first} and {last} are not seeds, as they do not start at the same step, but at "
            f"{logged[first][0]:,.0f} and {logged[last][0]:,.0f}. Join the parts of a resumed run "
            "in one file, or keep these runs apart with --group"
        )


def _is_a_copy(rows: DataFrame, longer: DataFrame) -> bool:
    """Whether a run that records no seed repeats another. Ten returns do not repeat by chance."""
    if rows.empty:
        return False
    source, split = rows.source.iloc[0], rows.split.iloc[0]
    returns, others = (select(each, source, split).value for each in (rows, longer))
    return bool(returns.nunique() >= 10) and np.array_equal(returns, others.head(len(returns)))
