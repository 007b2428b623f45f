"""Reads a CSV table, which may be unfinished, or saved again by a spreadsheet.

Lines and cells are indexed by their line numbers, so that an error can name its line. An error
says what is wrong, and leaves it to the caller to name the file.
"""

import csv
import io
import math
import re
import unicodedata
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pandas
from pandas import DataFrame, Series

from train_procgen.arrays import Array
from train_procgen.errors import UsageError
from train_procgen.storage.files import read_at_most

_DELIMITERS = ",;\t"
_NO_VALUE = ("", "nan", "-nan", "#n/a", "#num!")
_THOUSANDS = re.compile(r"\d{1,3}[.,]\d{3}")
_MEGABYTES = 256
_HEADER_LINES = 100  # the header must be among this many first lines


@dataclass(frozen=True)
class CsvFile:
    preamble: str  # the lines above the header
    delimiter: str
    header: list[str]
    body: Series  # the lines below the header that are not blank
    is_open_ended: bool  # whether the last of them has no line end

    def parse(
        self,
        numeric: Sequence[str],
        counts: Sequence[str] = (),
        others: Iterable[str] = (),
        text: Sequence[str] = (),
    ) -> DataFrame:
        """Read the columns `numeric`, `text` and `others`. Those of `counts` hold whole numbers."""
        keys, width, lines = list(map(key, self.header)), len(self.header), self.body.tolist()
        for name in (*numeric, *text):
            if (count := keys.count(key(name))) > 1:
                raise UsageError(f"it has {count} columns named {name}. Keep one of them")
        places = dict(sorted((self.header.index(n), n) for n in (*numeric, *text, *others) if n))
        # Decimal commas between commas give a line more cells, though at most twice as many.
        most = 1 + max([line.count(self.delimiter) for line in lines], default=0)
        surplus = list(range(width, min(most, 2 * width)))
        numbered = self.delimiter.join(map(str, range(width + len(surplus))))
        try:
            cells = pandas.read_csv(
                io.BytesIO("\n".join([numbered, *lines]).encode()),
                sep=self.delimiter,
                index_col=False,
                skipinitialspace=True,
                low_memory=False,
                usecols=[*places, *surplus],
                dtype={str(self.header.index(name)): object for name in (*numeric, *text)},
                keep_default_na=False,
                na_values=["", "nan"],
            )
        except ValueError as error:
            raise UsageError(f"it is not a table: {error}") from None
        if len(cells) != len(lines):
            raise UsageError("a cell in quotation marks spans several lines")
        cells.index, cells.columns = self.body.index, [*places.values(), *surplus]
        if surplus and len(too_long := cells[surplus].dropna(how="all")):
            count = len(_cells(self.body[line := too_long.index[0]], self.delimiter))
            raise UsageError(f"line {line}: it has {count} cells, but the header has {width}")
        numbers = {name: _numbers(cells[name], name in counts) for name in numeric}
        words = {name: _words(cells[name]) for name in text}
        columns = {name: cells[name] for name in places.values()}
        return DataFrame(columns | numbers | words, cells.index)

    def parse_log(
        self,
        numeric: Sequence[str],
        counts: Sequence[str],
        clock: str | None,
        text: Sequence[str] = (),
        *,
        everything: bool,
    ) -> DataFrame:
        """Read a table that may still be growing: a last line that looks half written is left out.

        `clock` is the column that grows from each row to the next.
        """
        is_cut_off = self.is_open_ended and self._ends_halfway(numeric, counts, clock, text)
        whole = replace(self, body=self.body.iloc[:-1]) if is_cut_off else self
        return whole.parse(numeric, counts, self.header if everything else (), text)

    def _ends_halfway(
        self, numeric: Sequence[str], counts: Sequence[str], clock: str | None, text: Sequence[str]
    ) -> bool:
        try:
            last_two = replace(self, body=self.body.tail(2)).parse(numeric, counts, text=text)
        except UsageError:
            return True
        are_of_one_run = len(last_two) == 2 and all(last_two[n].nunique() == 1 for n in text)
        if clock == self.header[-1] and are_of_one_run:  # steps that lack a digit are fewer
            return not last_two[clock].iloc[1] > last_two[clock].fillna(-1).iloc[0]
        return len(_cells(self.body.iloc[-1], self.delimiter)) < len(self.header)


def open_csv(path: Path, names: Sequence[str], advice: str) -> CsvFile:
    """Open the table whose header has one of `names`. Without one, the error ends in `advice`."""
    content = io.BytesIO(read_bytes(path))
    every_line = io.TextIOWrapper(content, "utf-8-sig", errors="replace").read().split("\n")
    lines = {n: line for n, line in enumerate(every_line, 1) if line.strip(f"{_DELIMITERS} ")}
    if not lines:
        raise UsageError("it is empty")
    if "\0" in lines[min(lines)]:
        raise UsageError("it is not text in UTF-8")
    first_lines = dict(list(lines.items())[:_HEADER_LINES])
    # A line that starts with # is the header only if no other line is.
    for top, line in sorted(first_lines.items(), key=lambda item: item[1].startswith("#")):
        for delimiter in sorted(_DELIMITERS, key=line.count, reverse=True):
            if find(header := _cells(line.removeprefix("#"), delimiter), names):
                rest = {n: text for n, text in lines.items() if n > top and text.strip("\0")}
                body = Series(list(rest.values()), np.array(list(rest), int), dtype=object)
                preamble = "\n".join(every_line[: top - 1])
                return CsvFile(preamble, delimiter, header, body, len(every_line) in rest)
    raise no_such_column(names, _likely_header(list(first_lines.values())), advice)


def read_bytes(path: Path) -> bytes:
    try:
        return read_at_most(path, _MEGABYTES)
    except OSError as error:
        raise UsageError(str(error.strerror or error)) from None


def no_such_column(names: Iterable[str], header: Iterable[str], advice: str) -> UsageError:
    shown = [name[:50] if name.isprintable() else ascii(name[:50]) for name in header if name]
    listed = ", ".join(shown[:30]) + (f" and {len(shown) - 30} more" if len(shown) > 30 else "")
    wanted = " or ".join(dict.fromkeys(names))
    return UsageError(f"it has no column {wanted}. Its columns are {listed or 'none'}. {advice}")


def find(header: Iterable[str], names: Iterable[str]) -> str | None:
    """The header's own spelling of the first of `names` that it has."""
    spellings = {key(own): own for own in header}
    return next((spellings[name] for name in map(key, names) if name in spellings), None)


def key(name: str) -> str:
    """A column's name as it is compared. Old baselines wrote no `misc/`, and forks use capitals."""
    return name.strip().lower().removeprefix("misc/")


def _likely_header(lines: list[str]) -> list[str]:
    """The cells of the first line that is no comment, or of the comment above it if it is data."""
    top = next((n for n, line in enumerate(lines) if not line.startswith("#")), len(lines) - 1)
    line = lines[top - 1] if top and re.match(r"[-\d]", lines[top]) else lines[top]
    return _cells(line.removeprefix("#"), max(_DELIMITERS, key=line.count))


def _cells(line: str, delimiter: str) -> list[str]:
    """The cells of one line, or none if it is not a line of a table."""
    with suppress(csv.Error):
        [cells] = csv.reader([line[:100_000]], delimiter=delimiter, skipinitialspace=True)
        return [cell.strip() for cell in cells]
    return []


def _words(cells: Series) -> Series:
    """A column of names, each spelt one way however its spaces and accents were typed."""
    texts = cells.dropna().unique()
    spelt = {text: " ".join(unicodedata.normalize("NFC", text).split()) for text in texts}
    return cells.map(spelt).astype(object).fillna("")


def _numbers(cells: Series, is_count: bool) -> Array:
    """Convert a column of text. Only the cells that are not plain numbers are read one by one."""
    text = cells.to_numpy(object, na_value="nan")
    try:
        numbers: Array = text.astype(float)
    except ValueError:
        numbers = np.full(len(text), np.inf)
    is_plain = ~np.isinf(numbers)
    if is_count:  # a count such as 16.000 may have a thousands separator
        is_plain &= np.isnan(numbers) | (numbers >= 0) & (numbers == numbers.round())
        is_plain &= np.array([cell.rstrip()[-4:-3] != "." for cell in text], bool)
    for row in np.flatnonzero(~is_plain):
        where = f"line {cells.index[row]}: {key(cells.name)}"
        numbers[row] = _number(text[row].strip(), is_count, where)
    return numbers


def _number(cell: str, is_count: bool, where: str) -> float:
    if cell.lower() in _NO_VALUE:
        return math.nan
    with suppress(ValueError):
        # A comma within a cell is a decimal comma, and a typeset table has its own minus sign.
        number = float(cell.replace(",", ".").replace("\N{MINUS SIGN}", "-"))
        is_whole = number >= 0 and number.is_integer() and not _THOUSANDS.fullmatch(cell)
        if math.isfinite(number) and (is_whole or not is_count):
            return number
    raise UsageError(
        f"{where} is {cell[:40]!r}, which is not a {'whole number' if is_count else 'number'}. "
        "Save numbers without units or thousands separators"
    )
