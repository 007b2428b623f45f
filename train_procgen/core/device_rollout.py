"""Keeps a rollout's observations on the device, where acting has already put them.

They are nearly all of a rollout's bytes. A compiled function gathers each minibatch from them, so
only the numbers of its rows cross to the device.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from train_procgen.arrays import Array
from train_procgen.runtime.backend import tf


@dataclass(frozen=True)
class DeviceRows:
    """Stands for `source[rows]` in a batch. Indexing or reshaping it changes only `rows`."""

    source: tf.Tensor | tf.Variable
    rows: Array

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.rows.shape, *self.source.shape[1:])

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def __getitem__(self, index: Any) -> DeviceRows:
        return DeviceRows(self.source, self.rows[index])

    def reshape(self, *shape: int) -> DeviceRows:
        leading = shape[: len(shape) - len(self.source.shape[1:])]
        return DeviceRows(self.source, self.rows.reshape(leading))


class ObsStore:
    """Room on the device for one rollout, which the compiled acting step fills."""

    def __init__(self, device: str, step_shape: tuple[int, ...], dtype: str, nsteps: int) -> None:
        envs, *shape = step_shape
        with tf.device(device):
            self._obs = tf.Variable(tf.zeros([nsteps * envs, *shape], dtype))
            self._filled = tf.Variable(0, dtype=tf.int64)
        self._rows = np.arange(nsteps * envs, dtype=np.int32).reshape(nsteps, envs).T

    def record(self, obs: tf.Tensor) -> None:
        """Append a step's observations. This is traced."""
        count = obs.shape[0]
        self._obs.scatter_update(tf.IndexedSlices(obs, self._filled + np.arange(count)))
        self._filled.assign((self._filled + count) % self._rows.size)

    def rollout(self) -> DeviceRows:
        """All steps, as [env, step, ...]. The next rollout overwrites them."""
        return DeviceRows(self._obs, self._rows)


def is_ours(function: object) -> bool:
    """Whether this package defines it. A user's code is only ever given NumPy's arrays."""
    return str(getattr(function, "__module__", "")).startswith("train_procgen.")
