"""Checks the state that users' parts and wrappers keep, so that a checkpoint gives it back."""

from copy import deepcopy

import numpy as np

from train_procgen.arrays import State
from train_procgen.errors import UsageError


def checked_copy(state: State, owner: str) -> State:
    """Copy a state. Refuse now what a checkpoint, hours later, could not hold or would change."""
    _check(state, owner)
    return deepcopy(state)


def _check(value: object, owner: str) -> None:
    if type(value) is dict:  # a subclass, such as Counter, would come back as a plain dict
        for key in (key for key in value if not isinstance(key, str) or key == "array"):
            raise UsageError(f'{owner} has the key {key!r}: use text other than "array"')
        for item in value.values():
            _check(item, owner)
    elif type(value) is list or type(value) is tuple:
        for item in value:
            _check(item, owner)
    elif isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "buif":
        pass
    elif not (value is None or isinstance(value, str | int | float)):
        raise UsageError(
            f"{owner} holds a {type(value).__name__}, and a checkpoint takes only arrays of "
            "numbers, numbers, text, lists and plain dicts"
        )
