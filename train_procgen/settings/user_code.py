"""Options that name code. A stored run records the names, but loading it never imports them."""

import inspect
import re
import sys
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from functools import cached_property
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from train_procgen.errors import UsageError
from train_procgen.settings.fingerprint import EVERYTHING, Fingerprint, fingerprint
from train_procgen.settings.games import GAMES, game_named
from train_procgen.settings.kinds import Choice
from train_procgen.settings.spelling import nearest
from train_procgen.silence import quietly

# The built-in classes. They are found as a user's are, so each needs only its line here.
ALGORITHMS = {
    "ppo2": "train_procgen.methods.ppo2:PPO2",
    "ppg": "train_procgen.methods.ppg:PPG",
    "daac": "train_procgen.methods.daac:DAAC",
    "idaac": "train_procgen.methods.idaac:IDAAC",
}
OPTIMIZERS = {
    "adam": "train_procgen.core.optimizers:Adam",
    "torch_adam": "train_procgen.core.optimizers:TorchAdam",
    "rmsprop": "train_procgen.core.optimizers:RMSprop",
    "muon": "train_procgen.core.optimizers:Muon",
}
_BUILT_IN = {"algorithm": ALGORITHMS, "optimizer": OPTIMIZERS}
_CLASS_FLAGS = ("algorithm", "addon", "optimizer")
CODE_FLAGS = ("network", "regularizer", *_CLASS_FLAGS, "env_name")
Function = Callable[..., Any]


@dataclass(frozen=True)
class ChoiceOrFunction:
    """One of the built-in `names`, or a user's function or class: itself, or as `module:name`."""

    names: Collection[str]
    noun: str = "function"

    @property
    def metavar(self) -> str:
        return "|".join([*self.names, f"MODULE:{self.noun.upper()}"])

    def convert(self, value: Any) -> str:
        name = name_of(value) if callable(value) else str(value)
        if name in self.names or re.fullmatch(r"\w[\w.]*:[\w.]+", name):
            return name
        choices = ", ".join([*self.names, f"a {self.noun} as package.module:{self.noun}"])
        raise ValueError(f"use {choices}{nearest(name, self.names)}")


class GameName:
    """Procgen's games joined by commas, or one Gymnasium id."""

    metavar = "NAME[,NAME...]"

    def convert(self, value: Any) -> str:
        if is_gymnasium_id(str(value)):
            if (game := game_named(str(value))) in GAMES:
                raise ValueError(f"write {game}, as Procgen's games go by their own names here")
            return str(value)
        try:
            return ",".join(Choice(GAMES).convert(part.strip()) for part in str(value).split(","))
        except ValueError as allowed:
            raise ValueError(f"{allowed}, or a Gymnasium id such as CartPole-v1") from None


class UserCode:
    """The code that the user has named in flags, or passed as objects in Python.

    Nothing else is ever imported, besides the built-in algorithms and optimizers.
    """

    def __init__(self, given: Mapping[str, Any] | None = None) -> None:
        self.given = {flag: value for flag, value in (given or {}).items() if flag in CODE_FLAGS}
        self._objects: dict[tuple[str, str], Function] = {  # by flag and name
            (flag, name_of(item)): item
            for flag, value in self.given.items()
            for item in _items(value)
            if callable(item)
        }

    def items(self, flag: str) -> list[Function | str]:
        """The user's code for `flag`, each as the object or the name that was given."""
        given = _items(self.given.get(flag))
        return [each for item in given for each in ([item] if callable(item) else code_in(item))]

    def names(self, flag: str) -> list[str]:
        return code_in(self.given.get(flag))

    def get(self, flag: str, name: str) -> Function:
        """Return the function or class of this name. It is imported when it is first needed."""
        if name in _BUILT_IN.get(flag, {}):
            return _import(flag, _BUILT_IN[flag][name])
        if name not in self.names(flag):
            raise UsageError(f"to continue training, pass --{flag} {name} again")
        if (flag, name) not in self._objects:
            self._objects[flag, name] = _import(flag, name)
        return self._objects[flag, name]

    def part(self, flag: str, name: str) -> Any:
        """Return the class that `--algorithm`, `--addon` or `--optimizer` names."""
        kind = self.get(flag, name)
        if not (isinstance(kind, type) and getattr(kind, "_flag", None) == flag):
            raise UsageError(f"--{flag} {name} is not a subclass of train_procgen.{flag.title()}")
        return kind

    @property
    def parts(self) -> list[Any]:
        """The classes of the user's own algorithm, add-ons and optimizer."""
        return [self.part(f, name) for f in _CLASS_FLAGS for name in self.names(f)]

    @property
    def trunk(self) -> Function | None:
        """The function that makes the user's own network, if there is one."""
        return next((self.get("network", name) for name in self.names("network")), None)

    def fingerprint(self, flag: str, name: str, copies: Path | None = None) -> Fingerprint | None:
        """The fingerprint of one piece of code, or of its `copies`. None if it has no source."""
        module, _, attribute = name.partition(":")
        target: Any = EVERYTHING if flag == "env_name" else attribute
        if name not in self.items(flag):
            target = self._objects[flag, name]
        else:
            make_findable(flag, name)
        return fingerprint(module, target, copies)

    @cached_property
    def fingerprints(self) -> dict[str, dict[str, Fingerprint]]:
        """The fingerprint of all code whose source can be read, by flag and name."""
        found: dict[str, dict[str, Fingerprint]] = {}
        for flag in self.given:
            for name in self.names(flag):
                if each := self.fingerprint(flag, name):
                    found.setdefault(flag, {})[name] = each
        return found

    def digests(self) -> dict[str, dict[str, str]]:
        """The fingerprints as a run stores them, in its setting "code"."""
        found = self.fingerprints
        return {flag: {name: each.digest for name, each in found[flag].items()} for flag in found}

    def require_unchanged(self, owner: object, stored: Mapping[str, Any]) -> None:
        """Refuse code that differs from what the `stored` settings were trained with."""
        before = stored.get("code") or {}
        for flag, digests in self.digests().items():
            for name, digest in digests.items():
                # A run has only one network, which may have been renamed or moved since.
                former = stored.get("network") if flag == "network" else name
                if before.get(flag, {}).get(former, digest) != digest:
                    raise changed_code(name, owner)

    def require_findable(self) -> None:
        """Refuse names whose modules cannot be found. No code is run."""
        for flag in self.given:
            for name in self.names(flag):
                if (flag, name) not in self._objects:
                    make_findable(flag, name)

    def require_named_again(self, owner: object, stored: Mapping[str, Any], *flags: str) -> None:
        """Refuse to go on without the code that `stored` settings name under any of `flags`."""
        for flag in flags:
            if (names := code_in(stored.get(flag))) and flag not in self.given:
                raise UsageError(
                    f"{owner} needs your own code, {' '.join(names)}, and loading a run never "
                    f"imports code: pass --{flag} again, as when training"
                )


def changed_code(name: str, run: object) -> UsageError:
    return UsageError(
        f"the code of {name} has changed since {run} was trained with it. The run folder has a "
        "copy in code/. If the change alters no result, pass --accept_code_change"
    )


def is_gymnasium_id(name: str) -> bool:
    """Whether it has the form `module:namespace/Name-v1`, where the first two are optional."""
    return bool(re.fullmatch(r"(\w[\w.]*:)?([\w-]+/)?[\w.-]+-v\d+", name))


def code_in(value: Any) -> list[str]:
    """The names of the user's code in a setting's value. Built-in names have no colon."""
    words = [name_of(item) if callable(item) else str(item) for item in _items(value)]
    return [name.strip() for word in words for name in word.split(",") if ":" in name]


def name_of(function: Function) -> str:
    """The name under which an object that was passed in Python is recorded."""
    module = getattr(function, "__module__", None) or "__main__"
    name = getattr(function, "__name__", type(function).__name__)
    return ":".join(re.sub(r"[^\w.]", "_", part) for part in (module, name))


def takes_arguments(function: Any, count: int) -> bool:
    """Whether `function` can be called with that many positional arguments."""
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
        package = re.split(r"[.:]", name)[0]
        if package != "train_procgen" and str(Path.cwd()) not in sys.path:
            sys.path.append(str(Path.cwd()))
        if package not in sys.modules and not find_spec(package):
            raise _not_found(flag, name, package)


def _items(value: Any) -> Collection[Any]:
    return value if isinstance(value, list | tuple) else [value]


def _import(flag: str, name: str) -> Function:
    make_findable(flag, name)
    module, _, attribute = name.partition(":")
    try:
        with quietly():  # the module probably imports TensorFlow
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
