"""The kinds of value that an option can take. Each reads typed text and Python values alike."""

import math
import os
import re
from collections.abc import Iterable
from dataclasses import dataclass
from decimal import Decimal
from typing import Any, Protocol

from train_procgen.errors import UsageError
from train_procgen.settings.spelling import nearest


class Kind(Protocol):
    @property
    def metavar(self) -> str: ...

    def convert(self, value: Any) -> Any:
        """Return the clean value, or raise ValueError with what is allowed."""


def require_utf8(path: str | os.PathLike[str]) -> None:
    """Refuse a name that safetensors, JSON and the plots could not take."""
    if re.search("[\ud800-\udfff]", str(path)):  # how Python holds bytes that it cannot decode
        raise UsageError(f"the name {os.fsencode(path)!r} is not UTF-8: rename it")
    try:
        os.fsencode(path)
    except UnicodeEncodeError:
        raise UsageError(f"this locale cannot spell the name {path}: set PYTHONUTF8=1") from None


def spell(value: Any) -> str:
    """A setting's value as a user would type it."""
    if isinstance(value, list | tuple):
        return " ".join(map(spell, value))
    if isinstance(value, float):
        return f"{value:.12g}"
    return str(value).lower() if value is None or isinstance(value, bool) else str(value)


@dataclass(frozen=True)
class Whole:
    """An integer. `25e6` and `25_000_000` count as integers."""

    low: int = 1
    high: int = 10**18
    metavar = "N"

    def convert(self, value: Any) -> int:
        try:
            number = Decimal(str(value))
            if self.low <= number <= self.high and number == number.to_integral_value():
                return int(number)
        except ArithmeticError:
            pass
        top = "1e18" if self.high == 10**18 else self.high
        raise ValueError(f"use a whole number from {self.low} to {top}")


@dataclass(frozen=True)
class Real:
    """A finite number in an interval whose `ends` are written as in mathematics."""

    low: float = 0
    high: float = math.inf
    ends: str = "[]"
    metavar = "X"

    def convert(self, value: Any) -> float:
        try:
            number = float(value)
        except (TypeError, ValueError, OverflowError):
            number = math.nan
        above = number > self.low if self.ends[0] == "(" else number >= self.low
        below = number < self.high if self.ends[1] == ")" else number <= self.high
        if math.isfinite(number) and above and below:
            return number
        lower = f"{'above' if self.ends[0] == '(' else 'at least'} {self.low:g}"
        upper = f"{'below' if self.ends[1] == ')' else 'at most'} {self.high:g}"
        bounds = [
            text for text, end in ((lower, self.low), (upper, self.high)) if math.isfinite(end)
        ]
        limits = f" that is {' and '.join(bounds)}" if bounds else ""
        raise ValueError(f"use a finite number{limits}")


@dataclass(frozen=True)
class Choice:
    """One of a few names, or of a few values of another `kind`, such as the numbers 4 and 8."""

    values: tuple[Any, ...]
    kind: Kind | None = None

    @property
    def metavar(self) -> str:
        return "|".join(map(str, self.values))

    def convert(self, value: Any) -> Any:
        if (converted := self.kind.convert(value) if self.kind else str(value)) in self.values:
            return converted
        names = list(map(str, self.values))
        raise ValueError(
            f"use one of {', '.join(names)}{'' if self.kind else nearest(converted, names)}"
        )


@dataclass(frozen=True)
class Several:
    """One or more values, given as separate words."""

    item: Kind

    @property
    def metavar(self) -> str:
        return self.item.metavar

    def convert(self, value: Any) -> tuple[Any, ...]:
        return tuple(self.item.convert(part) for part in value)


@dataclass(frozen=True)
class Listed(Several):
    """The values may also be joined by commas. If `repeatable`, each use of the flag adds some."""

    repeatable: bool = False

    def convert(self, value: Any) -> tuple[Any, ...]:
        parts: list[Any] = []
        for word in [value] if isinstance(value, str) or not isinstance(value, Iterable) else value:
            is_text = isinstance(word, str)
            parts += filter(None, map(str.strip, word.split(","))) if is_text else [word]
        return super().convert(parts or [""])


class Repeated(Several):
    """Each use of the flag gives one value, which may hold commas and spaces."""

    def convert(self, value: Any) -> tuple[Any, ...]:
        return super().convert(value if isinstance(value, list | tuple) else [value])


@dataclass(frozen=True)
class Truth:
    """True or false. As a flag it may stand alone, which means true."""

    metavar = "true|false"

    def convert(self, value: Any) -> bool:
        word = str(value).lower()
        if word not in ("true", "1", "false", "0"):
            raise ValueError("use true or false")
        return word in ("true", "1")


class Switch(Truth):
    """False by default. Its flag takes no value, and makes it true."""


class Table:
    """Values by name. It has no flag."""

    metavar = ""

    def convert(self, value: Any) -> dict[str, Any]:
        if not isinstance(value, dict):
            raise ValueError("use a table of names and values")
        return dict(value)


@dataclass(frozen=True)
class Pattern:
    expression: str
    metavar: str
    allowed: str

    def convert(self, value: Any) -> str:
        if not re.fullmatch(self.expression, str(value)):
            raise ValueError(f"use {self.allowed}")
        return str(value)


@dataclass(frozen=True)
class Location:
    """A path, held as text so that it can be stored as JSON."""

    suffixes: tuple[str, ...] = ()
    metavar = "PATH"

    def convert(self, value: Any) -> str:
        if not isinstance(value, str | os.PathLike) or not str(value):
            raise ValueError("give a path")
        require_utf8(value)
        if self.suffixes and not str(value).lower().endswith(self.suffixes):
            raise ValueError(f"use a name that ends in {' or '.join(self.suffixes)}")
        return os.path.expanduser(os.fspath(value))
