"""Options that name a user's code. A stored run records the names, but never imports them."""

import inspect
import re
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from train_procgen.errors import UsageError
from train_procgen.settings.games import GAMES
from train_procgen.settings.kinds import Choice, nearest

_OBJECT_FLAGS = ("network", "regularizer", "algorithm", "addon")
CODE_FLAGS = (*_OBJECT_FLAGS, "env_name")
Function = Callable[..., Any]


@dataclass(frozen=True)
class ChoiceOrFunction:
    """One of the built-in `names`, or a user's function or class as `module:name`."""

    names: tuple[str, ...]
    noun: str = "function"

    @property
    def metavar(self) -> str:
        return "|".join([*self.names, f"MODULE:{self.noun.upper()}"])

    def convert(self, value: Any) -> str:
        if value in self.names or re.fullmatch(r"\w[\w.]*:[\w.]+", str(value)):
            return str(value)
        choices = ", ".join([*self.names, f"a {self.noun} as package.module:{self.noun}"])
        raise ValueError(f"use {choices}{nearest(str(value), self.names)}")


class GameName:
    """Procgen's games joined by commas, or one Gymnasium id."""

    metavar = "NAME[,NAME...]"

    def convert(self, value: Any) -> str:
        if is_gymnasium_id(str(value)):
            return str(value)
        try:
            return ",".join(Choice(GAMES).convert(part.strip()) for part in str(value).split(","))
        except ValueError as allowed:
            raise ValueError(f"{allowed}, or a Gymnasium id such as CartPole-v1") from None


class UserCode:
    """The code that the user has named in flags, or passed as objects in Python.

    Nothing else is ever imported. `settings` is `given` with each object replaced by its name.
    """

    def __init__(self, given: Mapping[str, Any]) -> None:
        self._objects: dict[tuple[str, str], Function] = {}  # by flag and name
        named = {flag: self._name(flag, given[flag]) for flag in _OBJECT_FLAGS if flag in given}
        self.settings, self._passed = {**given, **named}, dict(self._objects)

    def _name(self, flag: str, value: Any) -> Any:
        if isinstance(value, list | tuple):
            return tuple(self._name(flag, item) for item in value) or None
        if not callable(value):
            return value
        self._objects[flag, name_of(value)] = value
        return name_of(value)

    def objects(self, flag: str) -> list[Function | str]:
        """What was given for `flag`, in a form that another `UserCode` can take."""
        return [self._passed.get((flag, name), name) for name in self.names(flag)]

    def names(self, flag: str) -> list[str]:
        return code_in(self.settings.get(flag))

    def check(self) -> None:
        """Refuse names whose modules cannot be found. No code is run."""
        for flag in CODE_FLAGS:
            for name in self.names(flag):
                if (flag, name) not in self._objects:
                    make_findable(flag, name)

    def load_named(self, flag: str) -> list[Function]:
        return [self.get(flag, name) for name in self.names(flag)]

    def get(self, flag: str, name: str) -> Function:
        if name not in self.names(flag):
            raise UsageError(f"training on needs {name} again: pass it as --{flag}")
        if (flag, name) not in self._objects:
            self._objects[flag, name] = _import(flag, name)
        return self._objects[flag, name]

    def require_named_again(self, owner: object, stored: Mapping[str, Any], *flags: str) -> None:
        for flag in flags:
            if (names := code_in(stored.get(flag))) and flag not in self.settings:
                raise UsageError(
                    f"{owner} needs your own code, {' '.join(names)}, and loading a run never "
                    f"imports code: pass --{flag} again, as when training"
                )


def is_gymnasium_id(name: str) -> bool:
    """Whether it has the form `module:namespace/Name-v1`, where the first two are optional."""
    return bool(re.fullmatch(r"(\w[\w.]*:)?([\w-]+/)?[\w.-]+-v\d+", name))


def code_in(value: Any) -> list[str]:
    """Those of a setting's names that stand for a user's code."""
    words = value if isinstance(value, list | tuple) else [value]
    names = [name.strip() for word in words if isinstance(word, str) for name in word.split(",")]
    return [name for name in names if ":" in name]


def name_of(function: Function) -> str:
    """The name under which an object that was passed in Python is recorded."""
    module = getattr(function, "__module__", None) or "__main__"
    name = getattr(function, "__name__", type(function).__name__)
    return ":".join(re.sub(r"[^\w.]", "_", part) for part in (module, name))


def takes_arguments(function: Any, count: int) -> bool:
    """Whether it can be called with that many positional arguments."""
    try:
        inspect.signature(function).bind(*[None] * count)
    except TypeError:
        return False
    except ValueError:  # some built-in functions have no signature
        pass
    return True


def make_findable(flag: str, value: str) -> None:
    """Put the current folder on `sys.path`, and refuse a module that is not found there."""
    for name in code_in(value):
        if str(Path.cwd()) not in sys.path:
            sys.path.append(str(Path.cwd()))
        package = re.split(r"[.:]", name)[0]
        if package not in sys.modules and not find_spec(package):
            raise _not_found(flag, name, package)


def _import(flag: str, name: str) -> Function:
    make_findable(flag, name)
    module, _, attribute = name.partition(":")
    try:
        found: Function | None = getattr(import_module(module), attribute, None)
    except ModuleNotFoundError as error:
        raise _not_found(flag, name, error.name) from None
    if not callable(found):
        raise UsageError(f"--{flag} {name} is not allowed: {module} does not define {attribute}")
    return found


def _not_found(flag: str, name: str, module: str | None) -> UsageError:
    return UsageError(
        f"--{flag} {name} is not allowed: there is no module {module}. Modules are named without "
        ".py, and found in the current folder or on PYTHONPATH"
    )
