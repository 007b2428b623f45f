"""Reshaping and indexing a `Batch`, which is a dict of arrays with one row per sample.

A rollout's arrays are [env, step, ...], and a minibatch's are [sample, ...]. Two kinds of entry
are different. A scalar, such as `cliprange`, applies to all samples. `states` is the LSTM's state
at the start of each sequence, so it has one row per sequence.
"""

from collections import Counter

import numpy as np

from train_procgen.arrays import Array, Batch
from train_procgen.core.device_frames import unread
from train_procgen.errors import RunError, UsageError

_NARROWER = {np.dtype(np.float64): np.float32, np.dtype(np.int64): np.int32}


def per_sample(batch: Batch) -> Batch:
    """The entries that have one row per sample."""
    return {
        name: rows for name, rows in unread(batch).items() if name != "states" and np.ndim(rows)
    }


def leading_shape(batch: Batch) -> tuple[int, ...]:
    """The shape of one of the entries that have one row per sample."""
    return tuple(next(iter(per_sample(batch).values())).shape)


def require_aligned(batch: Batch, axes: int, origin: str) -> None:
    """Refuse a batch whose entries differ in their first `axes` axes. `origin` begins the error."""
    shapes = {name: tuple(np.shape(rows)) for name, rows in per_sample(batch).items()}
    for usual, _ in Counter(shape[:axes] for shape in shapes.values()).most_common(1):
        if odd := [name for name, shape in shapes.items() if shape[:axes] != usual]:
            name = odd[0]
            raise UsageError(
                f"{origin} {name!r} with shape {shapes[name]}, while the other entries begin with "
                f"{usual}. Give every entry one row for each sample, or make it a scalar"
            )


def not_finite(batch: Batch) -> list[str]:
    """The names of the entries that hold nan or infinity. Frames on a device are passed over."""
    arrays = {
        k: v for k, v in unread(batch).items() if isinstance(v, np.ndarray | np.generic | float)
    }
    floats = {k: v for k, v in arrays.items() if np.asarray(v).dtype.kind == "f"}
    return [name for name, value in floats.items() if not np.isfinite(value).all()]


def checked_array(
    result: object, shape: tuple[int, ...], dtype: type, whose: str, hint: str = ""
) -> Array:
    """Return a hook's result as `dtype`. `hint` ends the error if it is then not finite."""
    if (found := np.asarray(result).shape) != shape:
        shown = found or type(result).__name__
        raise UsageError(f"{whose} must be an array of shape {shape}, not {shown}")
    array: Array = np.asarray(result, dtype)
    if not np.isfinite(array).all():
        raise RunError(f"{whose} has values that are not finite{hint}")
    return array


def flatten(rollout: Batch) -> Batch:
    """Reshape [env, step, ...] to [sample, ...]. All of environment 0's steps come first."""
    return rollout | {name: a.reshape(-1, *a.shape[2:]) for name, a in per_sample(rollout).items()}


def sequence_length(batch: Batch) -> int:
    """How many consecutive samples must stay together: 1 unless there is an LSTM."""
    return leading_shape(batch)[0] // len(batch["states"]) if "states" in batch else 1


def take(batch: Batch, rows: Array | slice) -> Batch:
    """Select samples of a flat batch. With an LSTM, `rows` must consist of whole sequences."""
    taken = {name: a[rows] for name, a in per_sample(batch).items()}
    if "states" in batch:
        length = sequence_length(batch)
        firsts = np.arange(leading_shape(batch)[0])[rows][::length]
        taken["states"] = batch["states"][firsts // length]
    return batch | taken


def split(batch: Batch, size: int | None) -> list[Batch]:
    """Cut a flat batch into micro-batches of at most `size` samples, or of one whole sequence."""
    count, length = leading_shape(batch)[0], sequence_length(batch)
    size = max(1, (size or count) // length) * length
    if size >= count:
        return [batch]
    return [take(batch, slice(start, start + size)) for start in range(0, count, size)]


def in_32_bits(batch: Batch) -> Batch:
    """Convert Python's numbers and NumPy's 64-bit arrays to the types that the network uses."""

    def narrow(value: object) -> object:
        if not isinstance(value, np.ndarray | np.generic | int | float):
            return value
        array = np.asarray(value)
        return array.astype(_NARROWER.get(array.dtype, array.dtype), copy=False)

    return {name: narrow(value) for name, value in unread(batch).items()}
