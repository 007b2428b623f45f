"""Reads columns from a CSV log: ours or another program's, finished or not, or a spreadsheet's."""

import csv
import io
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from train_procgen.analysis.series import Series
from train_procgen.arrays import Array
from train_procgen.errors import UsageError
from train_procgen.settings.kinds import require_utf8
from train_procgen.storage.files import read_at_most

RETURN, EVALUATED, ON_TRAINING_LEVELS = "eprewmean", "eval_eprewmean", "eval_train_eprewmean"
DEVIATION = "eval_eprewstd"  # only the evaluator logs it
_GLOBAL, _PER_RANK, _UPDATE = "global_timesteps", "total_timesteps", "nupdates"
_MEGABYTES = 256
_NO_VALUE = ("", "nan", "-nan", "#n/a", "#num!")
_HEADER_LINES = 100  # the header must be among the first so many


@dataclass(frozen=True)
class Columns:
    """Which columns to read. Of several names for one thing, a file's first that it has counts."""

    train: Sequence[str] = (RETURN,)
    test: Sequence[str] = (EVALUATED,)
    steps: Sequence[str] = (_GLOBAL, _PER_RANK)
    steps_per_row: int | None = None
    extra: Sequence[str] = ()
    everything: bool = False


@dataclass(frozen=True)
class LogFile:
    """Its rows are in order of steps. A row that has no value in a column has nan there."""

    steps: Array
    updates: Array
    columns: dict[str, Array]  # under the file's own names
    train: str | None  # the names of its returns
    test: str | None
    counts_all_learners: bool

    def series(self, column: str | None, learners: int = 1) -> Series | None:
        values = next((v for n, v in self.columns.items() if _key(n) == _key(column or "")), None)
        if values is None or not (known := np.isfinite(values)).any():
            return None
        return Series(self.all_steps(learners)[known], self.updates[known], values[known])

    def all_steps(self, learners: int) -> Array:
        return self.steps * (1 if self.counts_all_learners else learners)


def read_log(path: Path, wanted: Columns = Columns()) -> LogFile:
    """An error says what is wrong, and leaves it to the caller to name the file."""
    try:
        content = io.BytesIO(read_at_most(path, _MEGABYTES))
        lines = io.TextIOWrapper(content, "utf-8-sig", errors="replace").read().split("\n")
        return _parse(lines, wanted)
    except OSError as error:
        raise UsageError(str(error.strerror or error)) from None
    except csv.Error as error:
        raise UsageError(str(error)) from None


def log_or_error(path: Path, wanted: Columns) -> LogFile | UsageError:
    try:
        require_utf8(path)
        return read_log(path, wanted)
    except UsageError as error:
        return error


def _key(name: str) -> str:
    """Old baselines wrote no `misc/` prefix, and some forks write capitals."""
    return name.strip().lower().removeprefix("misc/")


def _parse(lines: list[str], wanted: Columns) -> LogFile:
    top, delimiter, header = _find_header(lines, [*wanted.train, *wanted.test])
    keys = list(map(_key, header))

    def first_of(names: Sequence[str]) -> str | None:
        return next((header[keys.index(_key(n))] for n in names if _key(n) in keys), None)

    train, test, clock, update = map(first_of, (wanted.train, wanted.test, wanted.steps, [_UPDATE]))
    if not clock and not wanted.steps_per_row:
        raise UsageError(
            f"its steps are missing, as its columns are {_listed(header)}: name theirs with "
            "--steps_column, or give --steps_per_row"
        )
    others = [first_of([name]) for name in (ON_TRAINING_LEVELS, DEVIATION, *wanted.extra)]
    names = list(dict.fromkeys(filter(None, [clock, update, train, test, *others])))
    for name in (name for name in names if keys.count(_key(name)) > 1):
        raise UsageError(f"it has {keys.count(_key(name))} columns named {name}: keep one")
    table = _Table(lines[top:], top, delimiter, header)
    counts = [name for name in (clock, update) if name]
    columns = table.numbers(names, counts, clock, everything=wanted.everything)
    rows = np.arange(1, len(table.line_numbers) + 1.0)
    steps = columns[clock] if clock else rows * (wanted.steps_per_row or 1)
    _, firsts, kinds = np.unique(steps, return_index=True, return_inverse=True)
    values = np.column_stack([columns[name] for name in names])
    bits = values.view(np.int64)  # so that nan equals nan
    same = (bits == bits[firsts[kinds]]).all(axis=1)
    for row in np.flatnonzero(~same):
        raise UsageError(
            f"line {table.line_numbers[row]}: step {steps[row]:.0f} is logged twice: keep one run "
            "in a file"
        )
    updates = columns[update][firsts] if update else rows[: len(firsts)]
    columns = {name: values[firsts] for name, values in columns.items()}
    return LogFile(steps[firsts], updates, columns, train, test, _key(clock or "") == _GLOBAL)


def _find_header(lines: list[str], returns: list[str]) -> tuple[int, str, list[str]]:
    """The header's line, delimiter and columns. It is the first line that names a return."""

    def cells(line: str, delimiter: str) -> list[str]:
        [found] = csv.reader([line[:100_000]], delimiter=delimiter, skipinitialspace=True)
        return [cell.strip() for cell in found]

    filled = [(i, line) for i, line in enumerate(lines[:_HEADER_LINES]) if line.strip()]
    if not filled:
        raise UsageError("it is empty")
    if "\0" in filled[0][1]:
        raise UsageError("it is not UTF-8 text: save it as CSV in UTF-8")
    for index, line in filled:
        for delimiter in sorted(",;\t", key=line.count, reverse=True):
            if {*map(_key, header := cells(line, delimiter))} & {*map(_key, returns)}:
                return index, delimiter, header
    first = next((line for _, line in filled if not line.startswith("#")), "")
    raise UsageError(
        f"it has no {' or '.join(dict.fromkeys(returns))}, as its columns are "
        f"{_listed(cells(first, max(',;' + chr(9), key=first.count)))}: name the return with "
        "--train_column or --test_column"
    )


def _listed(header: list[str]) -> str:
    names = [name[:50] if name.isprintable() else ascii(name[:50]) for name in header if name]
    return ", ".join(names[:30]) + (f" and {len(names) - 30} more" if len(names) > 30 else "")


class _Table:
    """The header and the lines below it. `top` lines came before them."""

    def __init__(self, lines: list[str], top: int, delimiter: str, header: list[str]) -> None:
        self._delimiter, self._header, blank = delimiter, header, f"{delimiter} \t\0"
        numbered = [(top + n, line) for n, line in enumerate(lines, 1) if line.strip(blank)][1:]
        # With no line end after it, the last line may be cut off anywhere.
        self._last = numbered.pop() if numbered and lines[-1].strip(blank) else None
        self._lines = [lines[0], *(line for _, line in numbered)]
        self.line_numbers = [number for number, _ in numbered]
        for number, line in numbered:
            if line.count(delimiter) >= len(header):
                cells = self._cells(line)
                if "".join(cells[len(header) :]).strip():
                    raise UsageError(
                        f"line {number}: it has {len(cells)} cells, and the header {len(header)}"
                    )

    def numbers(
        self, names: list[str], counts: list[str], clock: str | None, *, everything: bool
    ) -> dict[str, Array]:
        """Read `names`, which must hold numbers. With `everything`, other columns may hold text."""
        if self._last and self._is_whole(self._last[1], names, counts, clock):
            self._lines.append(self._last[1])
            self.line_numbers.append(self._last[0])
        columns = self._read([name for name in self._header if name] if everything else names)
        for name in names:
            values = columns[name]
            is_plain = values.dtype.kind in "if" and not np.isinf(values).any()
            if is_plain and name in counts:  # 16.000 may be a thousands separator's work
                least = 1000 if name == clock and values.dtype.kind == "f" else 0
                is_plain = bool(((values >= least) & (values % 1 == 0)).all())
            if not is_plain:
                cells = zip(self.line_numbers, self._read([name], str)[name], strict=True)
                values = [_number(name, cell, name in counts, line) for line, cell in cells]
            columns[name] = np.asarray(values, np.float64)
        return columns

    def _is_whole(self, line: str, names: list[str], counts: list[str], clock: str | None) -> bool:
        cells = dict(zip(self._header, self._cells(line), strict=False))
        try:
            row = {name: _number(name, cells[name], name in counts, 0) for name in names}
        except (UsageError, KeyError):
            return False
        if clock == self._header[-1] and len(self._lines) > 1:  # steps that are cut off are fewer
            before = self._cells(self._lines[-1])[len(self._header) - 1 :]
            return row[clock] > _number(clock, "".join(before), True, self.line_numbers[-1])
        return len(self._cells(line)) >= len(self._header)

    def _cells(self, line: str) -> list[str]:
        return next(csv.reader([line], delimiter=self._delimiter, skipinitialspace=True))

    def _read(self, names: list[str], dtype: type | None = None) -> dict[str, Any]:
        import pandas  # it is slow to load

        places = sorted({self._header.index(name) for name in names})
        try:
            frame = pandas.read_csv(
                io.BytesIO("\n".join(self._lines).encode()),
                sep=self._delimiter,
                usecols=places,
                index_col=False,
                skipinitialspace=True,
                dtype=dtype,
                keep_default_na=False,
                na_values=() if dtype else ("", "nan"),
                low_memory=False,
            )
        except ValueError as error:
            raise UsageError(f"it is not a table: {error}") from None
        if len(frame) != len(self.line_numbers):
            raise UsageError("a cell in quotation marks spans several lines")
        return {self._header[p]: frame[c].to_numpy() for p, c in zip(places, frame, strict=True)}


def _number(column: str, cell: object, is_count: bool, line: int) -> float:
    cell = cell.strip() if isinstance(cell, str) else ""  # early rows may lack the late columns
    if cell.lower() in _NO_VALUE and not is_count:
        return math.nan
    try:
        number = float(cell.replace(",", "."))  # a comma inside a cell is a decimal comma
    except ValueError:
        number = math.nan
    grouped = re.fullmatch(r"\d{1,3}[.,]\d{3}", cell)
    if not math.isfinite(number) or (is_count and (grouped or number < 0 or number % 1)):
        raise UsageError(
            f"line {line}: {_key(column)} is {cell[:40]!r}, not a {'whole ' if is_count else ''}"
            "number. Save numbers without units or thousands separators"
        )
    return number
