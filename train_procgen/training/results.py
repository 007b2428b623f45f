"""Checks what the hooks that the trainer calls return, and blames the hook."""

import math
import re
import warnings
from collections.abc import Mapping
from typing import Any, SupportsFloat

import numpy as np

from train_procgen.arrays import Array, Batch, Metrics
from train_procgen.core.batch import checked_array, not_finite
from train_procgen.errors import RunError, UsageError
from train_procgen.methods.base import Addon, Algorithm

_COLUMN_NAME = re.compile(r"\w[\w./ -]*")
_OWN_COLUMNS = re.compile(r"eprewmean|eplenmean|fps|time/.*|misc/.*(nupdates|timesteps|elapsed)")
NO_MORE_STEPS = object()


def rewards_of(addon: Addon, rollout: Batch) -> Array:
    result, whose = addon.rewards(rollout), f"the result of {type(addon).__name__}.rewards"
    return checked_array(result, rollout["dones"].shape, np.float64, whose)


def advantages_of(algorithm: Algorithm, rollout: Batch) -> Batch:
    hook, result = f"{type(algorithm).__name__}.advantages", algorithm.advantages(rollout)
    if not (isinstance(result, dict) and result.keys() >= {"advantages", "returns"}):
        raise UsageError(f'{hook} must return a dict with "advantages" and "returns"')
    for name in ("advantages", "returns"):
        whose = f"the entry {name!r} of {hook}"
        checked_array(result[name], rollout["dones"].shape, np.float64, whose)
    if bad := not_finite(result):
        raise RunError(f"{hook} returned {bad[0]!r} with values that are not finite")
    return result


def checked_progress(algorithm: Algorithm, progress: Any) -> tuple[int, int] | None:
    """Check what an extra phase has yielded. The result is None for NO_MORE_STEPS."""
    if progress is NO_MORE_STEPS:
        return None
    if np.shape(progress) != (2,):
        raise UsageError(
            f"{type(algorithm).__name__}.extra_phase must yield the steps done and their total, "
            f"not {progress!r}"
        )
    return int(progress[0]), int(progress[1])


def add_columns(metrics: Metrics, columns: Any, owner: object, hook: str) -> None:
    """Add the columns that a hook returned. None may replace another, or be a formula.

    A column may be nan, which stands for a value that is not known yet.
    """
    whose = f"{type(owner).__name__}.{hook}"
    if not isinstance(columns, Mapping | None):
        raise UsageError(f"{whose} must return a dict of columns, not {type(columns).__name__}")
    for name, value in (columns or {}).items():
        subject = f"{whose} logs the column {name!r}"
        if (
            name in metrics
            or _OWN_COLUMNS.fullmatch(str(name))
            or not _COLUMN_NAME.fullmatch(str(name))
        ):
            raise UsageError(f"{subject}: use a new name of letters, digits and _ . / -")
        if np.ndim(value) or not isinstance(value, SupportsFloat):
            raise UsageError(f"{subject}, whose value must be one number, not {value!r}")
        metrics[name] = value if type(value) is int else float(value)
        if math.isinf(metrics[name]):
            warnings.warn(f"{subject} with an infinite value", stacklevel=1)
