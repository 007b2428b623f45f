"""Tells which hooks a user's class has, and refuses one that is misspelt or in the wrong class."""

import inspect
from dataclasses import Field
from functools import lru_cache
from typing import Any

from train_procgen.core.packing import is_our_class
from train_procgen.envs.vec_env import EnvWrapper
from train_procgen.errors import UsageError
from train_procgen.methods.base import Addon, Algorithm, Part
from train_procgen.settings.spelling import edits

_HELPERS = vars(Part).keys() - {"check", "setup", "wrap_env", "needs", "unsupported"}


def overrides(addon: Addon, hook: str) -> bool:
    return getattr(getattr(addon, hook), "__func__", None) is not getattr(Addon, hook)


def hooks_in_use(kind: type) -> list[str]:
    """The methods of this package's classes that the user's classes override."""
    own = {name for base in _users_classes(kind) for name in vars(base)}
    return [name for name in _hooks(kind, are_methods=True) if name in own]


@lru_cache(maxsize=64)  # evaluation makes a wrapper for each episode
def require_spelling(kind: type) -> None:
    """Refuse a public member of `kind` whose name says that it was meant to be a hook."""
    known, defined = {name for base in _our_classes(kind) for name in vars(base)}, set[str]()
    is_idle = not any(
        name in known and not name.startswith("_") for c in _users_classes(kind) for name in vars(c)
    )
    for owner in _users_classes(kind):
        defined |= vars(owner).keys()
        for name, value in vars(owner).items():
            if name in known or name.startswith("_") or isinstance(value, Field | type):
                continue
            hooks = _hooks(kind, are_methods=_is_method(value))
            close = [h for h in hooks if h not in defined and edits(name.lower(), h) <= 2]
            if close:
                hint = f"Did you mean {close[0]}?"
            elif home := _home_of(name, value):
                hint = f"{name} belongs in an {home.__name__}."
            elif is_idle and _is_method(value):
                hint = f"The class has no hook. The hooks are {', '.join(hooks)}."
            else:
                continue
            raise UsageError(
                f"{owner.__name__}.{name} would have no effect, as the run does not know that "
                f"name. {hint} If it is your own, begin its name with _"
            )


def _home_of(name: str, value: Any) -> type | None:
    """The kind of class that has a hook with this name, and for a method with these arguments.

    Any class may have a `loss` to give to `add_learner`.
    """
    for kind in (EnvWrapper, Algorithm, Addon) if name != "loss" else ():
        if name in _hooks(kind, are_methods=_is_method(value)):
            pair = value, getattr(kind, name)
            if not callable(value) or len({(*inspect.signature(f).parameters,) for f in pair}) == 1:
                return kind
    return None


def _hooks(kind: type, *, are_methods: bool) -> list[str]:
    """The public methods, or else the other public attributes, that a subclass may override."""
    members = {name: value for base in _our_classes(kind) for name, value in vars(base).items()}
    if issubclass(kind, EnvWrapper):  # the rest is how the run drives an environment
        members = {name: members[name] for name in ("step", "observation", "logits")}
    return [
        name
        for name, value in members.items()
        if not (name.startswith("_") or name in _HELPERS) and _is_method(value) == are_methods
    ]


def _is_method(value: Any) -> bool:
    return callable(value) or inspect.ismethoddescriptor(value)


def _our_classes(kind: type) -> list[type]:
    return [base for base in kind.__mro__[::-1] if is_our_class(base)]


def _users_classes(kind: type) -> list[type]:
    return [base for base in kind.__mro__[:-1] if not is_our_class(base)]
