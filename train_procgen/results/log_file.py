"""Reads the returns from a CSV log: ours or baselines', finished or not, or from a spreadsheet."""

import csv
import io
import math
import re
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from train_procgen.arrays import Array
from train_procgen.errors import TooLargeError, UsageError
from train_procgen.results.series import Series
from train_procgen.runs.files import read_at_most

_RETURNS = RETURN, EVALUATED, ON_TRAINING_LEVELS = (
    "eprewmean",
    "eval_eprewmean",
    "eval_train_eprewmean",
)
_GLOBAL, _PER_RANK, _UPDATE = "global_timesteps", "total_timesteps", "nupdates"
_MEGABYTES = 256
_NO_VALUE = ("", "nan", "-nan", "#n/a", "#num!")


class NotALogError(UsageError):
    """The file has nothing to draw. Unlike damage, that is no reason to stop."""


@dataclass(frozen=True)
class LogFile:
    columns: dict[str, Array]  # by rising steps, with nan where a row has no value

    @property
    def counts_all_learners(self) -> bool:
        return _GLOBAL in self.columns

    def series(self, column: str, learners: int) -> Series | None:
        returns = self.columns.get(column)
        if returns is None or not (known := np.isfinite(returns)).any():
            return None
        steps = self.columns[_GLOBAL if self.counts_all_learners else _PER_RANK]
        updates = self.columns.get(_UPDATE, np.arange(len(steps)))
        scale = 1 if self.counts_all_learners else learners
        return Series(steps[known] * scale, updates[known], returns[known])


def read_log(path: Path) -> LogFile:
    try:
        content = io.BytesIO(read_at_most(path, _MEGABYTES))
        rows = _rows(io.TextIOWrapper(content, "utf-8-sig", errors="replace").read())
    except TooLargeError as error:
        raise NotALogError(str(error)) from None
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror or error}") from None
    except NotALogError:
        raise
    except (csv.Error, UsageError) as error:
        raise UsageError(f"cannot read {path}: {error}") from None
    if not any(math.isfinite(row[RETURN]) for row in rows):
        raise NotALogError(f"it has no value of {RETURN} yet")
    return LogFile({name: np.array([row[name] for row in rows]) for name in rows[0]})


def _rows(text: str) -> list[dict[str, float]]:
    lines = text.split("\n")
    top, delimiter, header = _header(lines)
    clock = _GLOBAL if _GLOBAL in header else _PER_RANK
    wanted = [name for name in (clock, _UPDATE, *_RETURNS) if name in header]
    by_steps: dict[float, dict[str, float]] = {}
    reader = csv.reader(lines[top + 1 :], delimiter=delimiter, skipinitialspace=True)
    for cells in reader:
        line = top + 1 + reader.line_num
        unfinished = line == len(lines)  # no line end follows, so its last cell may be cut off
        if not "".join(cells).strip() or (unfinished and len(cells) < len(header)):
            continue
        try:
            row = _numbers(cells, header, wanted)
            if unfinished and header[-1] == clock and row[clock] <= max(by_steps, default=0):
                continue
            if str(by_steps.setdefault(row[clock], row)) != str(row):
                raise UsageError(f"step {row[clock]:.0f} is logged twice: keep one run in a file")
        except UsageError as error:
            if not unfinished:
                raise UsageError(f"line {line}: {error}") from None
    return [by_steps[steps] for steps in sorted(by_steps)]


def _header(lines: list[str]) -> tuple[int, str, list[str]]:
    """Find the header's line, delimiter and columns. Old baselines wrote no `misc/` prefix."""
    for index, line in enumerate(lines):
        if found := re.search(rf'(?i)\b{RETURN}[" ]*([,;\t])|([,;\t])[" ]*{RETURN}\b', line):
            delimiter = found[1] or found[2]
            [cells] = csv.reader([line], delimiter=delimiter, skipinitialspace=True)
            header = [cell.strip().lower().removeprefix("misc/") for cell in cells]
            if RETURN in header and {_GLOBAL, _PER_RANK} & set(header):
                return index, delimiter, header
    if not "".join(lines).strip():
        raise NotALogError("it is empty")
    raise NotALogError(f"it is not a UTF-8 table with {RETURN} and misc/{_PER_RANK}")


def _numbers(cells: list[str], header: list[str], wanted: list[str]) -> dict[str, float]:
    if "".join(cells[len(header) :]).strip():
        raise UsageError(f"it has {len(cells)} cells, and the header {len(header)}")
    named = dict(zip(header, cells, strict=False))  # early rows may lack the late columns
    return {name: _number(name, named.get(name, "").strip()) for name in wanted}


def _number(column: str, cell: str) -> float:
    is_count = column not in _RETURNS
    if cell.lower() in _NO_VALUE and not is_count:
        return math.nan
    try:
        number = float(cell.replace(",", "."))  # a comma inside a cell is a decimal comma
    except ValueError:
        number = math.nan
    grouped = re.fullmatch(r"\d{1,3}[.,]\d{3}", cell)
    if not math.isfinite(number) or (is_count and (grouped or number < 0 or number % 1)):
        raise UsageError(
            f"{column} is {cell[:40]!r}, not a {'whole ' if is_count else ''}number. Save numbers "
            "without units or thousands separators"
        )
    return number
