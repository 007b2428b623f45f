"""Dropout whose masks are a pure function of a small key per sample.

A sample's mask depends on nothing else: not on its place in a batch, the batch's size, the kernel
or the device. Storing the key is therefore enough to regenerate the mask.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from train_procgen.arrays import Array
from train_procgen.runtime.backend import tf

KEY_SIZE = 3  # int32 values: a multiplier, a salt and a threshold
_HALF = 2**31
NO_DROPOUT = np.array([1, 0, -_HALF], np.int32)


def draw_keys(rng: np.random.Generator, count: int, rate: float) -> Array:
    """The keys of `count` independent masks that each drop a fraction `rate` of the elements."""
    keys = rng.integers(-_HALF, _HALF, (count, KEY_SIZE), dtype=np.int32)
    keys[:, 0] |= 1
    keys[:, 2] = int(rate * 2**32) - _HALF
    return keys


def labels_at(place: int, shape: Sequence[int]) -> Array:
    """Return a fixed random int32 label for each activation of the dropout layer `place`."""
    source = np.random.RandomState(place)  # the one generator whose stream NumPy never changes
    return source.randint(-_HALF, _HALF, tuple(shape), dtype=np.int32)


def drop(x: tf.Tensor, keys: tf.Tensor, place: int) -> tf.Tensor:
    """Apply dropout to `x`, [sample, height, width, channel], with `keys` of [sample, 3].

    `place` numbers the dropout layer. Each element has a fixed random label, which is XORed with
    the key's salt and multiplied by its odd multiplier, modulo 2^32. That multiply-shift hash is
    uniform over the keys, and far cheaper than a random number generator.
    """
    labels = labels_at(place, x.shape[1:])
    multiplier, salt, threshold = (tf.reshape(keys[:, i], [-1, 1, 1, 1]) for i in range(KEY_SIZE))
    hashed = tf.bitwise.bitwise_xor(labels, salt) * multiplier
    kept_share = (_HALF - tf.cast(threshold, tf.float64)) / 2**32
    return x * (tf.cast(hashed >= threshold, x.dtype) * tf.cast(1 / kept_share, x.dtype))
