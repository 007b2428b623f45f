"""The plain data that passes between the parts: its type names, and what a checkpoint can hold."""

from copy import deepcopy
from typing import Any

import numpy as np
from numpy.typing import NDArray

from train_procgen.errors import UsageError

Array = NDArray[Any]
Batch = dict[str, Any]  # arrays or tensors by name; core/batch.py describes their shapes
Metrics = dict[str, float]  # values for the log, by column
State = dict[str, Any]  # nested dicts and lists of arrays and JSON values, as a checkpoint stores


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
