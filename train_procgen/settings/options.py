"""How an option is declared: one dataclass field holds its default, kind, help text and scope."""

import dataclasses
import shlex
from collections.abc import Mapping
from enum import Enum, auto
from typing import Any, TypeVar

from train_procgen.errors import UsageError
from train_procgen.settings.kinds import Kind

Group = TypeVar("Group", bound="Options")
Fields = dict[str, dataclasses.Field[Any]]


class Scope(Enum):
    """What a setting is part of. `identity.py` compares runs by these scopes."""

    EXPERIMENT = auto()  # what is trained: the same in all runs of an experiment, and never changed
    RUN = auto()  # which run of its experiment this is, such as its seed: never changed either
    VALIDATION = auto()  # how the best checkpoint is chosen: fixed once a run has evaluated
    COURSE = auto()  # a resume may change it, but runs that differ in it are not averaged
    LAUNCH = auto()  # hardware, logging and the like, which every launch may choose anew


def option(
    default: Any,
    kind: Kind,
    help: str,
    *,
    scope: Scope = Scope.EXPERIMENT,
    alias: str | None = None,
    can_be_off: bool = False,
) -> Any:
    """Declare an option. If it `can_be_off`, None or the word "none" is a value of its own."""
    about = {"kind": kind, "help": help, "scope": scope, "alias": alias, "can_be_off": can_be_off}
    return dataclasses.field(default=default, metadata=about)


def options_of(kind: type) -> Fields:
    """The options that an algorithm's or add-on's class and its bases declare, by name."""
    attributes = {name: value for base in kind.__mro__[::-1] for name, value in vars(base).items()}
    options = {n: field for n, field in attributes.items() if isinstance(field, dataclasses.Field)}
    for name, field in options.items():
        field.name = name
    return options


def convert(field: dataclasses.Field[Any], value: Any) -> Any:
    """Return the clean value of one option, or raise a UsageError that names flag and value."""
    if field.metadata["can_be_off"] and str(value).lower() == "none":
        return None
    if field.default is None and (value is None or (isinstance(value, list | tuple) and not value)):
        return None
    try:
        return field.metadata["kind"].convert(value)
    except ValueError as allowed:
        words = value if isinstance(value, list | tuple) else [value]
        shown = shlex.join(str(word) for word in words)
        raise UsageError(f"--{field.name} {shown} is not allowed: {allowed}") from None


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options:
    """A group of options. An instance has passed every check, wherever its values came from.

    The first line of a group's docstring is its heading in `--help`.
    """

    def __post_init__(self) -> None:
        for name, field in self.fields().items():
            object.__setattr__(self, name, convert(field, getattr(self, name)))

    @classmethod
    def fields(cls) -> Fields:
        return {field.name: field for field in dataclasses.fields(cls)}

    @classmethod
    def names(cls) -> list[str]:
        return list(cls.fields())

    @classmethod
    def pick(cls: type[Group], values: Mapping[str, Any]) -> Group:
        """Build this group from those of `values` that belong to it."""
        return cls(**{name: values[name] for name in cls.names() if name in values})

    def as_dict(self) -> dict[str, Any]:
        return dataclasses.asdict(self)
