"""A reader for each format of log: a CSV table, baselines' monitor files and TensorBoard's events.

Each takes the files of one log, and returns that log, or those that a tidy table holds. An error
leaves it to the caller to name the files.
"""

import re
import struct
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import pandas
from pandas import DataFrame

from train_procgen.analysis.csv_file import find, key, no_such_column, open_csv, read_bytes
from train_procgen.analysis.frame import TEST, TRAIN
from train_procgen.analysis.log_file import GLOBAL_STEPS, UPDATES, Columns, Labels, Log
from train_procgen.errors import UsageError
from train_procgen.settings.games import game_named

TIDY_LAYOUT = (
    "Any program's results can be read from one CSV file, with the header "
    "method,game,seed,split,steps,return and rows such as PPO,maze,0,test,16384,5.2"
)
_NAME_THE_RETURN = "Name the return with --train_column or --test_column"
_RECORD_HEAD, _CHECKSUM = struct.Struct("<Q4x"), 4  # around each event: its length, and checksums


def read_table(files: Sequence[Path], wanted: Columns) -> list[Log]:
    """Read a CSV file with a row per update, or per some other span of steps.

    If it has any of the columns of `Labels`, they say which log each row belongs to.
    """
    returns = [*wanted.train, *wanted.test]
    file = open_csv(files[0], [*returns, "return"], _NAME_THE_RETURN)
    labels = {name: own for name in Labels._fields if (own := find(file.header, [name]))}
    if is_tidy := bool(labels) or all(find(file.header, [name]) for name in ("steps", "return")):
        clocks = wanted.steps if wanted.steps_per_row else (*wanted.steps, "steps")
        train = (*wanted.train, "return") if wanted.train == Columns.train else wanted.train
        wanted = replace(wanted, train=train, steps=clocks)
    if not find(file.header, [*wanted.train, *wanted.test]):
        raise no_such_column(returns, file.header, _NAME_THE_RETURN)
    clock, numeric = find(file.header, wanted.steps), wanted.numeric(file.header)
    if not clock and not wanted.steps_per_row:
        advice = "Name the steps with --steps_column, or give --steps_per_row"
        raise no_such_column(["of steps"], file.header, advice)
    counts = [name for name in (clock, find(file.header, [UPDATES])) if name]
    table = file.parse_log(numeric, counts, clock, [*labels.values()], everything=wanted.everything)
    is_global = key(clock or "") in (GLOBAL_STEPS, *(["steps"] if is_tidy else []))

    logs = []
    for its_labels, rows in _by_labels(table, labels, numeric).items():
        if clock:
            rows = _in_order(rows, clock, numeric)
        steps = rows[clock] if clock else np.full(len(rows), wanted.steps_per_row).cumsum()
        logs.append(_log(rows, steps, file.header, wanted, its_labels, is_global=is_global))
    return logs


def _by_labels(
    table: DataFrame, labels: dict[str, str], numeric: list[str]
) -> dict[Labels, DataFrame]:
    if not labels or table.empty:
        return {Labels(): table}
    table = table.dropna(subset=numeric, how="all")
    said = DataFrame({name: table[own] for name, own in labels.items()})
    for name, spelling in {"game": game_named, "split": str.lower, "seed": _seed}.items():
        if name in said:
            said[name] = said[name].map({text: spelling(text) for text in said[name].unique()})
    for name, cells in said.items():
        is_bad = ~cells.isin([TRAIN, TEST]) if name == "split" else cells == ""
        if is_bad.any():
            must = "be train or test" if name == "split" else "have a value"
            raise UsageError(f"line {is_bad.idxmax()}: {name} must {must}")
    groups = table.groupby([said[name] for name in said], sort=False)
    return {Labels(**dict(zip(said, values, strict=True))): rows for values, rows in groups}


def _seed(text: str) -> str:
    return re.sub(r"(?<=\d)[.,]0+$", "", text)  # as a spreadsheet or pandas may write it


def _in_order(rows: DataFrame, clock: str, numeric: list[str]) -> DataFrame:
    """Sort one run's rows. A row without steps belongs to the last step before it."""
    rows = rows[rows[clock].isna() | ~rows.duplicated(numeric)]  # an exact repeat does no harm
    if (is_twice := rows[clock].dropna().duplicated()).any():
        step = rows[clock][line := is_twice.idxmax()]
        raise UsageError(
            f"line {line}: step {step:.0f} is logged twice. Keep one run in a file, or tell the "
            "runs apart by the columns method, game, seed and split"
        )
    if len(rows) and rows[clock].isna().all():
        raise UsageError(f"line {rows.index[0]}: {key(clock)} has no value")
    filled = rows.assign(**{clock: rows[clock].ffill()})
    return filled.dropna(subset=clock).sort_values(clock, kind="stable")


def read_monitors(files: Sequence[Path], wanted: Columns) -> list[Log]:
    """Read files with a row per episode, one for each environment of a run.

    As in baselines' `load_results`, the episodes are put in the order in which they ended, and the
    steps are the sum of their lengths.
    """
    tables, starts, games = [], [], set()
    for path in files:
        file = open_csv(path, ["r"], "A monitor file has the columns r, l and t")
        spelt = {name: find(file.header, [name]) for name in "rlt"}
        names = {own: name for name, own in spelt.items() if own}
        start = re.search(r"t_start\W+(\d+\.?\d*)", file.preamble)
        if len(names) < 3 or not (start or len(files) == 1):
            raise UsageError(f"{path.name} lacks the line with t_start, or the column r, l or t")
        numeric = list(dict.fromkeys([*names, *wanted.numeric(file.header)]))
        table = file.parse_log(numeric, [str(spelt["l"])], spelt["t"], everything=wanted.everything)
        table = table.rename(columns=names)
        for name in "lt":
            if (is_empty := table[name].isna()).any():
                raise UsageError(f"line {is_empty.idxmax()} of {path.name}: {name} has no value")
        starts.append(float(start[1]) if start else 0.0)
        tables.append(table.assign(t=table.t + (starts[-1] - starts[0])))
        games |= set(map(game_named, re.findall(r"env_id\W+?[\"']([\w/:.-]+)[\"']", file.preamble)))
    if len(games) > 1 or any(each.t.max() < max(starts) - starts[0] - 60 for each in tables):
        raise UsageError(
            "the monitor files are of different environments or times. Give each run its own folder"
        )
    table = pandas.concat(tables).sort_values("t", kind="stable")
    if clock := find(table.columns.tolist(), wanted.steps):
        table = _by_clock(table, clock)
    steps, labels = (
        table[clock] if clock else table.l.cumsum(),
        Labels(game="".join(games - {"None"})),
    )
    wanted = replace(wanted, train=(*wanted.train, "r"))
    return [_log(table, steps, file.header, wanted, labels, is_global=len(files) > 1)]


def read_events(files: Sequence[Path], wanted: Columns) -> list[Log]:
    """Read the scalars of a run's event files. A tag is a column, and a step has a row.

    Where a tag has several values at one step, such as episodes that end together, each has a row.
    """
    by_file = {
        path: DataFrame(_scalars(path), columns=["step", "nth", "tag", "x"]) for path in files
    }
    header = list(dict.fromkeys(tag for its in by_file.values() for tag in its.tag.unique()))
    returns = list(filter(None, (find(header, names) for names in (wanted.train, wanted.test))))
    if not returns:
        raise no_such_column([*wanted.train, *wanted.test], header, _NAME_THE_RETURN)
    for tag in returns:
        steps = {path.name: its.step[its.tag == tag] for path, its in by_file.items()}
        spans = sorted((its.min(), its.max(), name) for name, its in steps.items() if len(its))
        for (_, end, first), (start, _, second) in pairwise(spans):
            if start <= end:
                raise UsageError(f"{first} and {second} log the same steps. Give one as the path")
        if not all(its.is_monotonic_increasing for its in steps.values()):
            raise UsageError(f"the steps of {tag} go back. Keep one run in a file")

    scalars = pandas.concat(by_file.values())
    scalars = scalars[scalars.tag.isin(header if wanted.everything else wanted.numeric(header))]
    table = scalars.groupby(["step", "nth", "tag"]).x.last().unstack().rename_axis(columns=None)
    if np.isinf(table[returns]).any(axis=None):
        raise UsageError(f"{' or '.join(returns)} is infinite")
    # baselines numbers its events by update, and logs the steps as one more scalar.
    if clock := find(header, wanted.steps):
        table = _by_clock(table, clock)
    steps = table[clock] if clock else table.index.get_level_values("step")
    return [
        _log(table, steps, header, wanted, Labels(), is_global=key(clock or "") == GLOBAL_STEPS)
    ]


def _by_clock(table: DataFrame, clock: str) -> DataFrame:
    """Give a row without steps the last step before it. The rows are in order of time."""
    table = table.assign(**{clock: table[clock].ffill()}).dropna(subset=clock)
    if not table[clock].is_monotonic_increasing:
        raise UsageError(f"the steps of {clock} go back. Keep one run in a file")
    return table


def _scalars(path: Path) -> Iterator[tuple[int, int, str, float]]:
    """Each scalar's step, its place among its tag's values at that step, its tag and its value.

    TensorBoard's own readers load TensorFlow, or else compute checksums in slow Python.
    """
    from google.protobuf.message import DecodeError
    from tensorboard.compat.proto.event_pb2 import Event
    from tensorboard.util.tensor_util import make_ndarray

    content, end, seen = read_bytes(path), 0, Counter[tuple[int, str]]()
    while (start := end + _RECORD_HEAD.size) <= len(content):
        end = start + _RECORD_HEAD.unpack_from(content, end)[0] + _CHECKSUM
        if end > len(content):  # the run is still writing this event
            return
        try:
            event = Event.FromString(content[start : end - _CHECKSUM])
        except DecodeError:
            raise UsageError(f"{path.name} is damaged at byte {start:,}") from None
        for value in event.summary.value:
            if value.HasField("simple_value"):
                number = value.simple_value
            elif value.metadata.plugin_data.plugin_name == "scalars" or seen[-1, value.tag]:
                seen[-1, value.tag] = 1  # only a tag's first tensor must say that it is a scalar
                number = float(make_ndarray(value.tensor))
            else:
                continue
            yield event.step, seen[event.step, value.tag], value.tag, number
            seen[event.step, value.tag] += 1


def _log(
    table: DataFrame,
    steps: Any,
    header: Sequence[str],
    wanted: Columns,
    labels: Labels,
    *,
    is_global: bool,
) -> Log:
    train, test = (find(table.columns.tolist(), names) for names in (wanted.train, wanted.test))
    if updates := find(table.columns.tolist(), [UPDATES]):
        table = table.assign(**{updates: table[updates].ffill().bfill()})
    table, steps = table.reset_index(drop=True), np.asarray(steps, float)
    return Log(table, steps, header, train, test, is_global, labels)
