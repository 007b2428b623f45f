"""Names that can stand for a user's code, which a stored file may hold but never imports."""

import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from train_procgen.config.games import GAMES
from train_procgen.config.kinds import Choice, CommaList, nearest
from train_procgen.errors import UsageError

CODE_FLAGS = ("network", "regularizer", "env_name")
Function = Callable[..., Any]


@dataclass(frozen=True)
class ChoiceOrFunction:
    names: tuple[str, ...]

    @property
    def metavar(self) -> str:
        return "|".join([*self.names, "MODULE:FUNCTION"])

    def convert(self, value: Any) -> str:
        if value in self.names or re.fullmatch(r"\w[\w.]*:[\w.]+", str(value)):
            return str(value)
        choices = ", ".join([*self.names, "a function as package.module:function"])
        raise ValueError(f"use {choices}{nearest(str(value), self.names)}")


class GameName:
    """Procgen's games joined by commas, or one Gymnasium id."""

    metavar = "NAME[,NAME...]"

    def convert(self, value: Any) -> str:
        if is_gymnasium_id(str(value)):
            return str(value)
        try:
            return CommaList(Choice(GAMES)).convert(value)
        except ValueError as allowed:
            raise ValueError(f"{allowed}, or a Gymnasium id such as CartPole-v1") from None


def is_gymnasium_id(name: str) -> bool:
    """As in `module:namespace/Name-v1`, where Gymnasium first imports the module, if given."""
    return bool(re.fullmatch(r"(\w[\w.]*:)?([\w-]+/)?[\w.-]+-v\d+", name))


def code_in(value: Any) -> list[str]:
    """Those of a setting's names that stand for a user's code."""
    names = value if isinstance(value, list | tuple) else [value]
    return [name for name in names if isinstance(name, str) and ":" in name]


def require_named_again(
    owner: object, stored: Mapping[str, Any], given: Mapping[str, Any], flags: Iterable[str]
) -> None:
    for flag in flags:
        if (names := code_in(stored.get(flag))) and flag not in given:
            raise UsageError(
                f"{owner} needs your own code, {' '.join(names)}, and a stored file never imports "
                f"code by itself: pass --{flag} again, as when training"
            )


def name_of(function: Function) -> str:
    """What a function that was passed in Python is recorded and logged as."""
    module = getattr(function, "__module__", None) or "__main__"
    name = getattr(function, "__name__", type(function).__name__)
    return ":".join(re.sub(r"[^\w.]", "_", part) for part in (module, name))
