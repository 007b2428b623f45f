"""Lets `Model.train` find the dropout mask that `Model.step` used for each sample.

baselines' `Runner.run` and `Model.train` have no place for a key, and the loop between them
belongs to the user, who shuffles and slices. So a sample is recognized by its content instead.
"""

import warnings
import zlib
from collections.abc import Iterator

import numpy as np

from train_procgen.arrays import Array, Batch
from train_procgen.networks.dropout import NO_DROPOUT

_Sample = tuple[int, str, float]
_ENOUGH = 2**14
_MOST = 2**20  # bounds the memory of a model that only acts; their frames would fill 13 GB


class MaskMemory:
    """Holds the recent keys and the older ones. The older are dropped once enough are recent."""

    def __init__(self) -> None:
        self._keys: dict[_Sample, bytes] = {}
        self._older: dict[_Sample, bytes] = {}
        self._used = False

    def remember(self, step: Batch) -> None:
        if len(self._keys) >= (_ENOUGH if self._used else _MOST):
            self._older, self._keys, self._used = self._keys, {}, False
        for sample, key in zip(_samples(step), step["dropout_keys"], strict=True):
            self._keys[sample] = key.tobytes()

    def recall(self, minibatch: Batch) -> Array:
        """Return each sample's key. One that was not collected with a mask gets no dropout."""
        self._used = True
        found = [
            self._keys.get(sample) or self._older.get(sample) or NO_DROPOUT.tobytes()
            for sample in _samples(minibatch)
        ]
        if set(found) == {NO_DROPOUT.tobytes()}:
            warnings.warn(
                "these samples are trained without dropout, as none was recently collected with "
                "it: use Runner, or step(..., training=True)",
                stacklevel=3,
            )
        return np.frombuffer(b"".join(found), np.int32).reshape(len(found), -1)


def _samples(batch: Batch) -> Iterator[_Sample]:
    # If two samples agree in all three, either one's mask gives both a ratio of 1.
    checksums = (zlib.crc32(frame.tobytes()) for frame in batch["obs"])
    actions = map(str, batch["actions"].tolist())
    return zip(checksums, actions, batch["neglogps"].tolist(), strict=True)
