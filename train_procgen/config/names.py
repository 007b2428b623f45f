"""Names that can stand for a user's code. Only a name that the user typed is ever imported."""

import os
import re
import sys
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from importlib import import_module
from importlib.util import find_spec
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
        if value in self.names or re.fullmatch(r"\w[\w.]*:[\w<>]+", str(value)):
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


def require_findable(settings: Mapping[str, Any]) -> None:
    """A quick look that runs none of the code. The current folder is searched too."""
    for flag in CODE_FLAGS:
        for name in code_in(settings.get(flag)):
            if os.getcwd() not in sys.path:  # noqa: PTH109
                sys.path.append(os.getcwd())  # noqa: PTH109
            package = re.split(r"[.:]", name)[0]
            if package not in sys.modules and not find_spec(package):
                raise _not_found(flag, name, f"there is no module {package}")


def import_functions(flag: str, value: Any) -> dict[str, Function]:
    """The user's functions among the names in `value`, by name."""
    require_findable({flag: value})
    functions = {}
    for name in code_in(value):
        module, _, attribute = name.partition(":")
        try:
            function = getattr(import_module(module), attribute, None)
        except ModuleNotFoundError as error:
            raise _not_found(flag, name, f"there is no module {error.name}") from None
        if not callable(function):
            raise UsageError(f"--{flag} {name} is not allowed: {module} has no such function")
        functions[name] = function
    return functions


def name_of(function: Function) -> str:
    """What a function that was passed in Python is recorded and logged as."""
    module = getattr(function, "__module__", None) or "__main__"
    return f"{module}:{getattr(function, '__name__', type(function).__name__)}"


def _not_found(flag: str, name: str, cause: str) -> UsageError:
    return UsageError(
        f"--{flag} {name} is not allowed: {cause}. Modules are named without .py, and found in "
        "the current folder or on PYTHONPATH"
    )
