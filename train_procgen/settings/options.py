"""How an option is declared: one dataclass field holds its default, kind and help."""

import dataclasses
import math
import shlex
from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

from train_procgen.errors import UsageError
from train_procgen.settings.kinds import Choice, Kind, Pattern, Real, Truth, Whole

Group = TypeVar("Group", bound="Options")


def option(
    default: Any,
    kind: Kind,
    help: str,
    *,
    alias: str | None = None,
    none_allowed: bool = False,
    may_change: bool = False,
) -> Any:
    """Declare an option. `may_change` marks one that does not alter the experiment."""
    metadata = {
        "kind": kind,
        "help": help,
        "alias": alias,
        "none_allowed": none_allowed or default is None,
        "spelt_none": none_allowed,
        "may_change": may_change,
    }
    return dataclasses.field(default=default, metadata=metadata)


def part_option(
    default: bool | int | float | str,
    help: str,
    *,
    choices: Sequence[str] | None = None,
    low: float | None = None,
    high: float | None = None,
) -> Any:
    """Declare an option of an algorithm or an add-on, as an attribute of its class.

    Its type is that of `default`. It becomes a flag and a keyword of the same name, and is stored
    with the run. A number may be bounded by `low` and `high`, and a text limited to `choices`.
    """
    kind: Kind
    if isinstance(default, bool):
        kind = Truth()
    elif isinstance(default, int):
        kind = Whole(int(-1e18 if low is None else low), int(1e18 if high is None else high))
    elif isinstance(default, float):
        kind = Real(-math.inf if low is None else low, math.inf if high is None else high)
    elif isinstance(default, str):
        kind = Choice(tuple(choices)) if choices else Pattern(r"(?s).*", "TEXT", "any text")
    else:
        raise UsageError(f"an option's default must be a bool, int, float or str, not {default!r}")
    return option(default, kind, help)


def convert(field: dataclasses.Field[Any], value: Any) -> Any:
    """The clean value of one option, or a UsageError that names the flag and the value."""
    spelt_none = field.metadata["spelt_none"] and str(value).lower() == "none"
    if field.metadata["none_allowed"] and (value is None or spelt_none):
        return None
    try:
        return field.metadata["kind"].convert(value)
    except ValueError as allowed:
        words = value if isinstance(value, list | tuple) else [value]
        shown = shlex.join(str(word) for word in words)
        raise UsageError(f"--{field.name} {shown} is not allowed: {allowed}") from None


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options:
    """A group of options. An instance has passed every check, wherever its values came from."""

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            object.__setattr__(self, field.name, convert(field, getattr(self, field.name)))

    @classmethod
    def names(cls) -> list[str]:
        return [field.name for field in dataclasses.fields(cls)]

    @classmethod
    def pick(cls: type[Group], values: Mapping[str, Any]) -> Group:
        """Build this group from those of `values` that belong to it."""
        return cls(**{name: values[name] for name in cls.names() if name in values})

    def as_dict(self) -> dict[str, Any]:
        return dataclasses.asdict(self)
