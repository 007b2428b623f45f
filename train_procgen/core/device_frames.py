"""Keeps a rollout's observations on the device, where acting has already put them.

They are nearly all of a rollout's bytes. A compiled function gathers each minibatch from them, so
only the numbers of its rows cross to the device. They are copied to the host only if some code
reads them from their batch.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, MutableMapping
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np

from train_procgen.arrays import Array, Batch
from train_procgen.runtime.backend import tf


@dataclass
class DeviceRows:
    """Stands for `source[rows]` in a batch. Indexing or reshaping it changes only `rows`."""

    source: tf.Tensor
    rows: Array
    download: Callable[[], Array]  # returns all of `source` on the host, and copies it only once
    on_host: Array | None = None  # once it is read, this copy counts, as the reader may change it

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.rows.shape, *self.source.shape[1:])

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def __getitem__(self, index: Any) -> DeviceRows:
        return DeviceRows(self.source, self.rows[index], self.download)

    def reshape(self, *shape: int) -> DeviceRows:
        leading = shape[: len(shape) - len(self.source.shape[1:])]
        return DeviceRows(self.source, self.rows.reshape(leading), self.download)

    def read(self) -> Array:
        if self.on_host is None:
            self.on_host = self.download()[self.rows]
        return self.on_host


class LazyBatch(dict[str, Any]):
    """A batch that gives its readers NumPy arrays in place of `DeviceRows`."""

    def __getitem__(self, name: str) -> Any:
        value = super().__getitem__(name)
        return value.read() if isinstance(value, DeviceRows) else value

    def __iter__(self) -> Iterator[str]:
        """With this overridden, `dict(batch)` and `**batch` also go through `__getitem__`."""
        return super().__iter__()

    def __or__(self, other: Any) -> Any:
        return LazyBatch(unread(self) | unread(other))

    def __ror__(self, other: Any) -> Any:
        return LazyBatch(unread(other) | unread(self))

    def copy(self) -> LazyBatch:
        return LazyBatch(unread(self))

    # dict's own versions of these would bypass `__getitem__`.
    get, items, values = Mapping.get, Mapping.items, Mapping.values  # type: ignore[assignment]
    pop, setdefault = MutableMapping.pop, MutableMapping.setdefault


def unread(batch: Batch) -> Batch:
    """A batch's entries, in which frames that nobody has read are still `DeviceRows`."""
    return {
        name: value.read() if isinstance(value, DeviceRows) and value.on_host is not None else value
        for name, value in dict.items(batch)
    }


class FrameStore:
    """Room on the device for the observations of one rollout, which the acting step fills."""

    def __init__(self, device: str, first_step: Array, nsteps: int) -> None:
        envs, *shape = first_step.shape
        with tf.device(device):
            self._obs = tf.Variable(tf.zeros([nsteps * envs, *shape], first_step.dtype.name))
            self._filled = tf.Variable(0, dtype=tf.int64)
        self._rows = np.arange(nsteps * envs, dtype=np.int32).reshape(nsteps, envs).T

    def record(self, obs: tf.Tensor) -> None:
        """Append a step's observations. This is traced."""
        count = obs.shape[0]
        self._obs.scatter_update(tf.IndexedSlices(obs, self._filled + np.arange(count)))
        self._filled.assign((self._filled + count) % self._rows.size)

    def rollout(self) -> DeviceRows:
        """All steps, as [env, step, ...]. The next rollout reuses the memory unless it is held."""
        frames = self._obs.value()
        return DeviceRows(frames, self._rows, cache(frames.numpy))
