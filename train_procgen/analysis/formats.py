"""A reader for each format of log: a CSV table, baselines' monitor files and TensorBoard's events.

Each takes the files of one log. An error leaves it to the caller to name that log.
"""

import re
import struct
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import pairwise
from pathlib import Path

import numpy as np
import pandas
from pandas import DataFrame, Series

from train_procgen.analysis.csv_file import find, key, no_such_column, open_csv, read_bytes
from train_procgen.analysis.log_file import GLOBAL_STEPS, UPDATES, Columns, Log
from train_procgen.errors import UsageError

_NAME_THE_RETURN = "Name the return with --train_column or --test_column"
_RECORD_HEAD, _CHECKSUM = struct.Struct("<Q4x"), 4  # around each event: its length, and checksums


def read_table(files: Sequence[Path], wanted: Columns) -> Log:
    """Read a CSV file with a row per update, or per some other span of steps."""
    file = open_csv(files[0], [*wanted.train, *wanted.test], _NAME_THE_RETURN)
    clock, numeric = find(file.header, wanted.steps), wanted.numeric(file.header)
    if not clock and not wanted.steps_per_row:
        advice = "Name the steps with --steps_column, or give --steps_per_row"
        raise no_such_column(["of steps"], file.header, advice)
    counts = [name for name in (clock, find(file.header, [UPDATES])) if name]
    table = file.parse_log(numeric, counts, clock, everything=wanted.everything)

    positions = Series(np.arange(1.0, len(table) + 1), table.index)
    steps = table[clock] if clock else positions * wanted.steps_per_row
    if not (np.diff(steps) > 0).all():
        steps = steps[~table.duplicated(numeric)]  # a row that is repeated exactly does no harm
        steps = steps.sort_values(kind="stable")
        for line, step in steps[steps.duplicated()].items():
            raise UsageError(
                f"line {line}: step {step:.0f} is logged twice. Keep one run in a file"
            )
        table = table.loc[steps.index]
    return _log(table, steps, file.header, wanted, is_global=key(clock or "") == GLOBAL_STEPS)


def read_monitors(files: Sequence[Path], wanted: Columns) -> Log:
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
        for line in table.index[table.t.isna()]:
            raise UsageError(f"line {line} of {path.name}: t has no value")
        starts.append(float(start[1]) if start else 0.0)
        tables.append(table.assign(t=table.t + (starts[-1] - starts[0])))
        games |= set(re.findall(r"env_id\W+([\w/:.-]+)", file.preamble))
    if len(games) > 1 or any(each.t.max() < max(starts) - starts[0] - 60 for each in tables):
        raise UsageError(
            "the monitor files are of different environments or times. Give each run its own folder"
        )
    table = pandas.concat(tables).sort_values("t", kind="stable")
    wanted = Columns(train=(*wanted.train, "r"), test=wanted.test)
    return _log(table, table.l.cumsum(), file.header, wanted, is_global=len(files) > 1)


def read_events(files: Sequence[Path], wanted: Columns) -> Log:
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
        if table[clock].isna()[table[returns].notna().any(axis=1)].any():
            raise UsageError(f"{clock} is not logged at every step that has a return")
        table = table.dropna(subset=clock)
    steps = table[clock] if clock else table.index.get_level_values("step")
    return _log(table, steps, header, wanted, is_global=key(clock or "") == GLOBAL_STEPS)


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
    table: DataFrame, steps: Series, header: Sequence[str], wanted: Columns, *, is_global: bool
) -> Log:
    train, test = (find(table.columns.tolist(), names) for names in (wanted.train, wanted.test))
    return Log(table.reset_index(drop=True), steps.to_numpy(float), header, train, test, is_global)
