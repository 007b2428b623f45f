"""Reads scores that papers report, to set them beside the user's own.

reported.csv has the test returns of six methods on easy mode with 200 levels, after 25M steps: the
mean and the sample standard deviation over each method's runs. They are computed from the scores
that Agarwal et al. (arXiv 2108.13264) collected from the methods' authors, in rliable's
procgen_data.json.
"""

import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas
from pandas import DataFrame

from train_procgen.analysis.csv_file import find, key, no_such_column, open_csv
from train_procgen.analysis.frame import GAP, REPORTED, TEST, TRAIN, by
from train_procgen.analysis.protocols import changes_the_task
from train_procgen.analysis.ranges import Ranges, normalize, with_ranges
from train_procgen.errors import UsageError
from train_procgen.settings.games import GAMES, game_named
from train_procgen.settings.presets import PRESETS
from train_procgen.settings.spelling import nearest

_SHIPPED, _EXPERIMENT = Path(__file__).with_name("reported.csv"), PRESETS["easy-200"]
_NUMERIC = (TRAIN, TEST, "std", "train_std", "test_std", "runs")
_COLUMNS = "It needs method, game, train or test, and either std and runs or a row per seed"
_LAYOUT = "Write CSV, with the header method,game,test,std,runs and rows such as X,maze,6.2,0.3,5"


def files_among(sources: Sequence[str]) -> list[Path]:
    """Those of --reported's values that are files, and not the names of shipped methods."""
    return [Path(source).expanduser() for source in sources if re.search(r"[./]", source)]


def with_reported(scores: DataFrame, sources: Sequence[str], ranges: Ranges) -> DataFrame:
    """Add a group for each reported method, on the games and in the mode of `scores`."""
    games, modes = scores.game.unique().tolist(), scores.scoring_mode.unique()
    tables = [_read_source(source, scores) for source in dict.fromkeys(sources)]
    methods = [method for table in tables for method in table.method.unique()]
    if twice := [method for method in methods if methods.count(method) > 1]:
        raise UsageError(f"--reported has {twice[0]} twice. Give one of them another name")
    table = pandas.concat(tables, ignore_index=True)
    table = table[table.game.isin(games)]
    if lacking := set(methods) - set(table.method):
        raise UsageError(f"--reported has no score of {min(lacking)} on {', '.join(games)}")

    runs = DataFrame({"group": table.method + " (reported)", "game": table.game})
    runs = runs.assign(run=runs.group, steps=table.steps, summarized=table.runs, published=False)
    runs = runs.assign(scoring_game=runs.game, scoring_mode=modes[0] if len(modes) == 1 else None)
    runs = with_ranges(runs.assign(measured_by=REPORTED, source=REPORTED), ranges)
    runs["normalizable"] = runs.range_low.notna().groupby(runs.group).transform("all")
    known = {}
    for split in (TRAIN, TEST):
        its = runs.assign(value=table[split], deviation=table[f"{split}_std"])
        known[split] = its.assign(normalized=normalize(its).where(its.normalizable))
    columns = ["value", "normalized"]
    known[GAP] = runs.join(known[TRAIN][columns] - known[TEST][columns])
    added = [known.get(split, runs).assign(split=split) for split in scores.split.unique()]
    added_in_order = pandas.concat(added).sort_index(kind="stable")
    return pandas.concat([scores, added_in_order], ignore_index=True)


def _read_source(source: str, scores: DataFrame) -> DataFrame:
    for path in files_among([source]):
        try:
            return _read(path, scores.game.unique()).assign(steps=np.nan)
        except UsageError as error:
            raise UsageError(f"cannot read {path}: {error}. {_LAYOUT}") from None
    methods = {name.lower(): its for name, its in by(_read(_SHIPPED, ()), "method").items()}
    if source.lower() not in methods:
        names = ", ".join(its.method.iloc[0] for its in methods.values())
        raise UsageError(f"--reported {source} is not allowed: use {names} or a CSV file")
    mode, levels = _EXPERIMENT.distribution_mode, _EXPERIMENT.num_levels
    is_same = (scores.scoring_mode == mode).all() and (scores.num_levels == levels).any()
    if not is_same or changes_the_task(scores):
        raise UsageError(
            f"--reported {source} has scores for --distribution_mode {mode} --num_levels {levels}, "
            "and your scores are not known to be of that experiment"
        )
    return methods[source.lower()].assign(steps=_EXPERIMENT.global_timesteps)


def _read(path: Path, own_games: Sequence[str]) -> DataFrame:
    """A row per seed, whose `runs` is nan, or a row per game with the number of its runs."""
    file = open_csv(path, ["method"], _COLUMNS)
    has = {
        name: own
        for name in (*_NUMERIC, "method", "game", "seed")
        if (own := find(file.header, [name]))
    }
    for needed in (["game"], [TRAIN, TEST], ["seed", "runs"]):
        if not has.keys() & needed:
            raise no_such_column(needed, file.header, _COLUMNS)
    if has.keys() >= {"seed", "runs"}:
        raise UsageError(f"it has both seed and runs. {_COLUMNS}")
    if has.keys() >= {TRAIN, TEST, "std"}:
        raise UsageError("std may be of train or of test. Name it train_std or test_std")
    numeric = [has[name] for name in _NUMERIC if name in has]
    names = [name for name in ("method", "game", "seed") if name in has]
    table = file.parse(numeric, [has.get("runs", "")], text=[has[name] for name in names])
    table = table.rename(columns=key).rename(
        columns={"std": "test_std" if TEST in has else "train_std"}
    )
    if table.empty:
        raise UsageError("it has no rows")
    for name in (*names, *has.keys() & {"runs"}):
        if (is_empty := table[name].isna() | (table[name] == "")).any():
            raise UsageError(f"line {is_empty.idxmax()}: it lacks its {name}")
    table["game"] = table.game.map(game_named)
    for line, game in table.game.items():
        if game not in (*GAMES, *own_games):
            raise UsageError(
                f"line {line}: {game} is not a game{nearest(game, [*GAMES, *own_games])}"
            )
    if (is_twice := table.duplicated(names)).any():
        line = is_twice.idxmax()
        raise UsageError(f"line {line}: an earlier line has the same {' and '.join(names)}")
    table = table.reindex(columns=["method", "game", *_NUMERIC])
    if (is_bad := (table.runs == 0) | (table.train_std < 0) | (table.test_std < 0)).any():
        raise UsageError(f"line {is_bad.idxmax()}: runs must be at least 1, and std at least 0")
    return table
