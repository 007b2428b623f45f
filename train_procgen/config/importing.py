"""Imports the code that a user has named."""

import re
import sys
from collections.abc import Mapping
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from train_procgen.config.names import CODE_FLAGS, Function, code_in
from train_procgen.errors import UsageError


def make_findable(settings: Mapping[str, Any]) -> None:
    """Put the current folder on `sys.path`, and refuse what is not found. No code is run."""
    for flag in CODE_FLAGS:
        for name in code_in(settings.get(flag)):
            if str(Path.cwd()) not in sys.path:
                sys.path.append(str(Path.cwd()))
            package = re.split(r"[.:]", name)[0]
            if package not in sys.modules and not find_spec(package):
                raise _not_found(flag, name, f"there is no module {package}")


def import_functions(flag: str, value: Any) -> dict[str, Function]:
    """The user's functions among the names in `value`, by name."""
    make_findable({flag: value})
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


def import_network(name: str | None) -> Function | None:
    """The user's function, or None if `name` is not of one."""
    return next(iter(import_functions("network", name).values()), None)


def _not_found(flag: str, name: str, cause: str) -> UsageError:
    return UsageError(
        f"--{flag} {name} is not allowed: {cause}. Modules are named without .py, and found in "
        "the current folder or on PYTHONPATH"
    )
