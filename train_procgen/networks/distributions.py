"""Distributions over actions.

An instance is a batch of distributions inside a loss, and its methods return one number per sample.
Sampling is done in NumPy, whose random streams can be saved. The NumPy methods are static.
`sample` takes its random numbers from `draw_noise`, so that each row can have a stream of its own.
"""

from __future__ import annotations

import math

import numpy as np

from train_procgen.arrays import Array
from train_procgen.runtime.backend import tf

_HALF_LOG_TWO_PI = math.log(2 * math.pi) / 2


class Categorical:
    def __init__(self, logits: tf.Tensor) -> None:
        self._logps = tf.nn.log_softmax(logits)

    def log_prob(self, actions: tf.Tensor) -> tf.Tensor:
        return tf.reduce_sum(self._logps * tf.one_hot(actions, self._logps.shape[1]), axis=1)

    def entropy(self) -> tf.Tensor:
        return -tf.reduce_sum(tf.exp(self._logps) * self._logps, axis=1)

    def kl(self, other_logits: tf.Tensor) -> tf.Tensor:
        """KL(this policy || the other)."""
        other = tf.nn.log_softmax(other_logits)
        return tf.reduce_sum(tf.exp(self._logps) * (self._logps - other), axis=1)

    @staticmethod
    def draw_noise(logits: Array, rng: np.random.Generator) -> Array:
        return rng.random(len(logits))

    @staticmethod
    def sample(logits: Array, noise: Array) -> tuple[Array, Array]:
        """Return the actions and their negative log-probabilities."""
        logps = log_softmax(logits)
        actions = invert_cdf(np.exp(logps), noise)
        return actions, -logps[np.arange(len(logps)), actions].astype(np.float32)

    @staticmethod
    def neglogp(logits: Array, actions: Array) -> Array:
        neglogps: Array = -log_softmax(logits)[np.arange(len(logits)), actions]
        return neglogps.astype(np.float32)

    @staticmethod
    def mode(logits: Array) -> Array:
        actions: Array = logits.argmax(axis=-1)
        return actions


class Gaussian:
    """A diagonal Gaussian. A row of logits holds the means, then the log standard deviations."""

    def __init__(self, logits: tf.Tensor) -> None:
        self._means, self._log_stds = tf.split(logits, 2, axis=1)

    def log_prob(self, actions: tf.Tensor) -> tf.Tensor:
        squares = tf.square((actions - self._means) / tf.exp(self._log_stds))
        return -tf.reduce_sum(squares / 2 + self._log_stds + _HALF_LOG_TWO_PI, axis=1)

    def entropy(self) -> tf.Tensor:
        return tf.reduce_sum(self._log_stds + _HALF_LOG_TWO_PI + 0.5, axis=1)

    def kl(self, other_logits: tf.Tensor) -> tf.Tensor:
        """KL(this policy || the other)."""
        means, log_stds = tf.split(other_logits, 2, axis=1)
        spread = tf.exp(2 * self._log_stds) + tf.square(self._means - means)
        return tf.reduce_sum(log_stds - self._log_stds + (spread / tf.exp(2 * log_stds) - 1) / 2, 1)

    @staticmethod
    def draw_noise(logits: Array, rng: np.random.Generator) -> Array:
        return rng.normal(size=(len(logits), logits.shape[1] // 2))

    @staticmethod
    def sample(logits: Array, noise: Array) -> tuple[Array, Array]:
        means, log_stds = np.split(logits, 2, axis=-1)
        actions = (means + np.exp(log_stds) * noise).astype(np.float32)
        return actions, Gaussian.neglogp(logits, actions)

    @staticmethod
    def neglogp(logits: Array, actions: Array) -> Array:
        means, log_stds = np.split(logits, 2, axis=-1)
        squares = np.square((actions - means) / np.exp(log_stds))
        neglogps: Array = (squares / 2 + log_stds + np.float32(_HALF_LOG_TWO_PI)).sum(axis=-1)
        return neglogps

    @staticmethod
    def mode(logits: Array) -> Array:
        return np.split(logits, 2, axis=-1)[0]


Distribution = Categorical | Gaussian


def log_softmax(logits: Array) -> Array:
    shifted = logits.astype(np.float64) - logits.max(axis=-1, keepdims=True)
    result: Array = shifted - np.log(np.exp(shifted).sum(axis=-1, keepdims=True))
    return result


def invert_cdf(probabilities: Array, uniforms: Array) -> Array:
    """Turn each row's uniform number from [0, 1) into a sample from that row's probabilities."""
    actions: Array = (probabilities.cumsum(axis=-1)[:, :-1] <= uniforms[:, None]).sum(axis=-1)
    return actions
