"""Tells which hooks a user's class has, and refuses one that is misspelt or in the wrong class.

A member that some code mentions is a helper. One that nothing mentions, and whose name is close to
a hook's, would be ignored without a word.
"""

import difflib
import dis
import inspect
import sys
from collections.abc import Iterable, Iterator
from dataclasses import Field
from functools import lru_cache
from itertools import pairwise
from types import CodeType
from typing import Any

from train_procgen.core.packing import is_our_class
from train_procgen.envs.vec_env import EnvWrapper
from train_procgen.errors import UsageError
from train_procgen.methods.base import Addon, Algorithm, Part

_HELPERS = vars(Part).keys() - {"check", "setup", "needs", "unsupported"}
_DICTS = ("state", "env_state")  # `self.state.update` does not mention a method of the part


def overrides(addon: Addon, hook: str) -> bool:
    return getattr(getattr(addon, hook), "__func__", None) is not getattr(Addon, hook)


def hooks_in_use(kind: type) -> list[str]:
    """The methods of this package's classes that the user's classes override."""
    own = {name for base in _users_classes(kind) for name in vars(base)}
    return [name for name in _hooks(kind, are_methods=True) if name in own]


@lru_cache(maxsize=64)  # evaluation makes a wrapper for each episode
def require_spelling(kind: type, *callers: type) -> None:
    """Refuse a member of `kind` that was meant to be a hook. The `callers` may mention members."""
    classes, known = _users_classes(kind), {n for c in _our_classes(kind) for n in vars(c)}
    members = [(c, name, value) for c in classes for name, value in vars(c).items()]
    members = [each for each in members if not each[1].startswith("_")]
    is_idle = not any(name in known for _, name, _ in members)
    for owner, name, value in members:
        if name in known or isinstance(value, Field) or inspect.isclass(value):
            continue
        hint = _hint(kind, owner, name, _is_method(value))
        if not hint and is_idle and _is_method(value):
            hint = f"The hooks are {', '.join(_hooks(kind, are_methods=True))}."
        if hint and not _is_mentioned(name, value, [kind, *callers]):
            raise UsageError(
                f"{owner.__name__}.{name} would have no effect, as the run does not know that name "
                f"and your code never uses it. {hint} If it is your own, begin its name with _"
            )


def _hint(kind: type, owner: type, name: str, is_method: bool) -> str | None:
    """Say which hook the name is close to, unless the class that defines it has that hook too."""
    hints = {
        hook: f"{hook} belongs in an {other.__name__}."
        for other in (EnvWrapper, Algorithm, Addon)
        for hook in _hooks(other, are_methods=is_method)
    }
    hints |= {hook: f"Did you mean {hook}?" for hook in _hooks(kind, are_methods=is_method)}
    close = difflib.get_close_matches(name.lower(), hints, n=1, cutoff=0.75)
    return hints[close[0]] if close and (close[0] == name or close[0] not in vars(owner)) else None


def _hooks(kind: type, *, are_methods: bool) -> list[str]:
    """The public methods, or else the other public attributes, that a subclass may override."""
    members = {name: value for base in _our_classes(kind) for name, value in vars(base).items()}
    if issubclass(kind, EnvWrapper):  # the rest is how the run drives an environment
        members = {name: members[name] for name in ("step", "observation")}
    return [
        name
        for name, value in members.items()
        if not (name.startswith("_") or name in _HELPERS) and _is_method(value) == are_methods
    ]


def _is_method(value: Any) -> bool:
    return inspect.isfunction(value) or isinstance(value, staticmethod | classmethod)


def _our_classes(kind: type) -> list[type]:
    return [base for base in kind.__mro__[::-1] if is_our_class(base)]


def _users_classes(kind: type) -> list[type]:
    return [base for base in kind.__mro__[:-1] if not is_our_class(base)]


def _is_mentioned(name: str, member: Any, kinds: Iterable[type]) -> bool:
    """Whether any function of these classes or of their modules, but `member`, reads the name."""
    classes = [base for kind in kinds for base in _users_classes(kind)]
    modules = {sys.modules.get(base.__module__) for base in classes} - {None}
    things = [*classes, *(value for module in modules for value in vars(module).values())]
    for thing in things:
        is_users = inspect.isclass(thing) and not is_our_class(thing)
        for value in vars(thing).values() if is_users else [thing]:
            codes = () if value is member else _codes_in(value)
            if any(name in code.co_names and _reads(code, name) for code in codes):
                return True
    return False


def _codes_in(value: Any) -> Iterator[CodeType]:
    """The code of a function, however it is decorated, and of the functions within it."""
    if isinstance(value, CodeType):
        yield value
        inner = list(value.co_consts)
    else:
        names = ("__code__", "__wrapped__", "__func__", "fget", "func")
        found = (name for name in names if inspect.getattr_static(value, name, None) is not None)
        inner = [] if inspect.isclass(value) else [getattr(value, name) for name in found]
    for each in inner:
        yield from _codes_in(each)


def _reads(code: CodeType, name: str) -> bool:
    return any(
        now.argval == name and now.opname != "LOAD_CONST" and before.argval not in _DICTS
        for before, now in pairwise(dis.get_instructions(code))
    )
