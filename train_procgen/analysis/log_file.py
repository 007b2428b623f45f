"""Reads a CSV log: ours or another program's, finished or not, or saved again by a spreadsheet.

Lines and cells are indexed by their line numbers, so that an error can name its line.
"""

import io
import math
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas
from pandas import DataFrame, Series

from train_procgen.analysis.frame import COLUMN, ROLLOUTS, TEST, TRAIN, VALIDATION, make_rows
from train_procgen.arrays import Array
from train_procgen.errors import UsageError
from train_procgen.storage.files import read_at_most

GLOBAL_STEPS, _UPDATES = "global_timesteps", "nupdates"
_VALIDATION_TRAIN, _VALIDATION_STD = "eval_train_eprewmean", "eval_eprewstd"
_DELIMITERS = ",;\t"
_NO_VALUE = ("", "nan", "-nan", "#n/a", "#num!")
_THOUSANDS = re.compile(r"\d{1,3}[.,]\d{3}")
_MEGABYTES = 256
_HEADER_LINES = 100  # the header must be among this many first lines


@dataclass(frozen=True)
class Columns:
    """The columns to read. Of several names for one thing, the first that a file has is used."""

    train: Sequence[str] = ("eprewmean",)
    test: Sequence[str] = ("eval_eprewmean",)
    steps: Sequence[str] = (GLOBAL_STEPS, "total_timesteps")
    steps_per_row: int | None = None
    extra: str | None = None  # one more column of numbers
    everything: bool = False  # whether to read all other columns too, which may hold text


@dataclass(frozen=True)
class Log:
    """A log's table in order of steps, under the file's own column names."""

    table: DataFrame
    steps: Array
    updates: Array
    train: str | None  # the column of training returns
    test: str | None  # the column of test returns
    counts_all_learners: bool

    def over_learners(self, learners: int) -> "Log":
        """The same log with its steps counted over all learners."""
        return self if self.counts_all_learners else replace(self, steps=self.steps * learners)

    def values(self, column: str | None) -> Array:
        """A column's numbers, which are nan where it has none or if there is no such column."""
        name = _find(self.table.columns, [column] if column else [])
        return np.asarray(self.table[name]) if name else np.full(len(self.steps), np.nan)

    def has_values(self, column: str | None) -> bool:
        return not np.isnan(self.values(column)).all()


def read_log(path: Path, wanted: Columns = Columns()) -> Log:
    """Read one file. An error says what is wrong, and leaves it to the caller to name the file."""
    lines, ends_with_newline = _read_lines(path)
    top, delimiter, header = _find_header(lines, [*wanted.train, *wanted.test])
    train, test, clock = (_find(header, n) for n in (wanted.train, wanted.test, wanted.steps))
    if not clock and not wanted.steps_per_row:
        raise UsageError(
            f"it has no column of steps. Its columns are {_listed(header)}. Name the steps with "
            "--steps_column, or give --steps_per_row"
        )
    update = _find(header, [_UPDATES])
    others = [_find(header, [n]) for n in (_VALIDATION_TRAIN, _VALIDATION_STD, wanted.extra) if n]
    counts = [name for name in (clock, update) if name]
    numeric = list(dict.fromkeys(filter(None, [*counts, train, test, *others])))

    layout = _Layout(delimiter, header, numeric, counts)
    body = lines[(lines.index > top) & (lines.str.strip(f"{delimiter} \t\0") != "")]
    if not ends_with_newline and lines.index[-1] in body.index and layout.is_cut_off(body, clock):
        body = body.iloc[:-1]
    table = layout.parse(body, everything=wanted.everything)

    positions = Series(np.arange(1.0, len(table) + 1), table.index)
    steps = table[clock] if clock else positions * wanted.steps_per_row
    if not steps.is_unique:  # a row that is repeated exactly does no harm
        steps = steps[~table.duplicated(numeric)]
    steps = steps.sort_values(kind="stable")
    for line, step in steps[steps.duplicated()].items():
        raise UsageError(f"line {line}: step {step:.0f} is logged twice. Keep one run in a file")
    table = table.loc[steps.index].reset_index(drop=True)
    updates = table[update] if update else positions.head(len(table))
    is_global = _key(clock or "") == GLOBAL_STEPS
    return Log(table, steps.to_numpy(), updates.to_numpy(), train, test, is_global)


def rows_of_logs(logs: Mapping[str, Log], column: str | None, prefer_test: bool) -> DataFrame:
    """The rows of a run's logs, which are given by split. Each return gets its source.

    `column` is one more to take. With `prefer_test`, a test log's column of test returns is used
    even if that log has a column of training returns.
    """
    found = {(ROLLOUTS, split): (log, log.train) for split, log in logs.items()}
    test_log, main = logs.get(TEST), logs.get(TRAIN) or logs[TEST]
    if test_log and (prefer_test or not test_log.train) and test_log.has_values(test_log.test):
        found[ROLLOUTS, TEST] = test_log, test_log.test
    found |= {(COLUMN, split): (log, column) for split, log in logs.items()}
    found[VALIDATION, TRAIN] = main, _VALIDATION_TRAIN
    found = {key: (log, name) for key, (log, name) in found.items() if log.has_values(name)}
    if main.has_values(main.test):
        # `learn` and other programs measure this column as they do eprewmean. `train` does not.
        is_validation = main.has_values(_VALIDATION_TRAIN) or main.has_values(_VALIDATION_STD)
        found.setdefault((VALIDATION if is_validation else ROLLOUTS, TEST), (main, main.test))

    curves = [
        make_rows(log.steps, log.updates, log.values(name), split=split, source=source)
        for (source, split), (log, name) in found.items()
    ]
    return pandas.concat(curves or [make_rows([], [], [], split=TRAIN, source=ROLLOUTS)])


@dataclass(frozen=True)
class _Layout:
    """How the lines below a header are read."""

    delimiter: str
    header: list[str]
    numeric: list[str]  # the columns that must hold numbers
    counts: list[str]  # those of them that must hold a whole number in every row

    def parse(self, lines: Series, *, everything: bool = False) -> DataFrame:
        keys, width = list(map(_key, self.header)), len(self.header)
        for name in self.numeric:
            if (count := keys.count(_key(name))) > 1:
                raise UsageError(f"it has {count} columns named {name}. Keep one of them")
        names = filter(None, self.header) if everything else self.numeric
        places = dict(sorted((self.header.index(name), name) for name in names))
        # Decimal commas between commas give a line more cells, though at most twice as many.
        most = 1 + max((line.count(self.delimiter) for line in lines.tolist()), default=0)
        surplus = list(range(width, min(most, 2 * width)))
        numbered = self.delimiter.join(map(str, range(width + len(surplus))))
        cells = _read_csv(
            [numbered, *lines.tolist()],
            self.delimiter,
            usecols=[*places, *surplus],
            dtype={str(self.header.index(name)): object for name in self.numeric},
            na_values=["", "nan"],
        )
        if len(cells) != len(lines):
            raise UsageError("a cell in quotation marks spans several lines")
        cells = cells.set_axis(lines.index).set_axis([*places.values(), *surplus], axis="columns")
        for line in cells[surplus].dropna(how="all").index if surplus else ():
            count = len(_cells(lines[line], self.delimiter))
            raise UsageError(f"line {line}: it has {count} cells, but the header has {width}")
        numbers = {name: _numbers(cells[name], name in self.counts) for name in self.numeric}
        return DataFrame({name: cells[name] for name in places.values()} | numbers, lines.index)

    def is_cut_off(self, lines: Series, clock: str | None) -> bool:
        """Whether the last line looks half written, as in the log of a run that is going."""
        try:
            last_two = self.parse(lines.tail(2))
        except UsageError:
            return True
        if clock == self.header[-1] and len(last_two) == 2:  # steps that lack a digit are fewer
            return bool(last_two[clock].iloc[1] <= last_two[clock].iloc[0])
        return len(_cells(lines.iloc[-1], self.delimiter)) < len(self.header)


def _numbers(cells: Series, is_count: bool) -> Array:
    """Convert a column of text. Only the cells that are not plain numbers are read one by one."""
    text = cells.to_numpy(object, na_value="")
    numbers: Array = pandas.to_numeric(text, errors="coerce").astype(float)
    is_plain = np.isfinite(numbers)
    if is_count:  # a small count, such as 16.000, may have a thousands separator
        is_plain &= (numbers >= 1000) & (numbers == numbers.round())
    lines, column = cells.index.tolist(), _key(cells.name)
    for row in np.flatnonzero(~is_plain):
        numbers[row] = _number(text[row].strip(), is_count, f"line {lines[row]}: {column}")
    return numbers


def _number(cell: str, is_count: bool, where: str) -> float:
    if cell.lower() in _NO_VALUE and not is_count:
        return math.nan
    with suppress(ValueError):
        number = float(cell.replace(",", "."))  # a comma within a cell is a decimal comma
        is_whole = number >= 0 and number.is_integer() and not _THOUSANDS.fullmatch(cell)
        if math.isfinite(number) and (is_whole or not is_count):
            return number
    raise UsageError(
        f"{where} is {cell[:40]!r}, which is not a {'whole ' * is_count}number. Save numbers "
        "without units or thousands separators"
    )


def _read_lines(path: Path) -> tuple[Series, bool]:
    """The lines that are not blank, and whether a line end follows the last of them."""
    try:
        content = io.BytesIO(read_at_most(path, _MEGABYTES))
    except OSError as error:
        raise UsageError(str(error.strerror or error)) from None
    lines = io.TextIOWrapper(content, "utf-8-sig", errors="replace").read().split("\n")
    filled = {number: line for number, line in enumerate(lines, 1) if line.strip()}
    if not filled:
        raise UsageError("it is empty")
    if "\0" in filled[min(filled)]:
        raise UsageError("it is not UTF-8 text. Save it as CSV in UTF-8")
    return Series(list(filled.values()), np.array(list(filled)), dtype=object), len(
        lines
    ) not in filled


def _find_header(lines: Series, returns: list[str]) -> tuple[int, str, list[str]]:
    """The number, the delimiter and the cells of the first line that names one of `returns`."""
    first_lines = lines.head(_HEADER_LINES)
    for number, line in first_lines.items():
        if any(_key(name) in line.lower() for name in returns):
            for delimiter in sorted(_DELIMITERS, key=line.count, reverse=True):
                if _find(header := _cells(line, delimiter), returns):
                    return number, delimiter, header
    first = next((line for line in first_lines if not line.startswith("#")), "")
    columns = _listed(_cells(first, max(_DELIMITERS, key=first.count)))
    raise UsageError(
        f"it has no column {' or '.join(dict.fromkeys(returns))}. Its columns are {columns}. "
        "Name the return with --train_column or --test_column"
    )


def _cells(line: str, delimiter: str) -> list[str]:
    """The cells of one line, or none if it is not a line of a table."""
    try:
        [cells] = _read_csv([line[:100_000]], delimiter, header=None, dtype=object).to_numpy()
    except ValueError:
        return []
    return [cell.strip() for cell in cells]


def _read_csv(lines: list[str], delimiter: str, **options: Any) -> DataFrame:
    try:
        return pandas.read_csv(
            io.BytesIO("\n".join(lines).encode()),
            sep=delimiter,
            index_col=False,
            skipinitialspace=True,
            keep_default_na=False,
            low_memory=False,
            **options,
        )
    except ValueError as error:
        raise UsageError(f"it is not a table: {error}") from None


def _find(header: Sequence[str], names: Sequence[str]) -> str | None:
    """The header's own spelling of the first of `names` that it has."""
    spellings = {_key(own): own for own in header}
    return next((spellings[key] for key in map(_key, names) if key in spellings), None)


def _key(name: str) -> str:
    """A column's name as it is compared. Old baselines wrote no `misc/`, and forks use capitals."""
    return name.strip().lower().removeprefix("misc/")


def _listed(header: list[str]) -> str:
    names = [name[:50] if name.isprintable() else ascii(name[:50]) for name in header if name]
    return ", ".join(names[:30]) + (f" and {len(names) - 30} more" if len(names) > 30 else "")
