"""Distributions over actions. They are sampled on the host, whose random streams can be saved."""

import math
from typing import Protocol

import numpy as np

from train_procgen.arrays import Array
from train_procgen.parallel.backend import tf

_HALF_LOG_TWO_PI = math.log(2 * math.pi) / 2


class Distribution(Protocol):
    """`logits` are the policy head's outputs, a row a sample."""

    def draw(self, logits: Array, rng: np.random.Generator) -> tuple[Array, Array]:
        """Actions, and their negative log-probabilities."""

    def likeliest(self, logits: Array) -> Array: ...

    def judge(self, logits: tf.Tensor, actions: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """The log-probability of `actions`, and the entropy."""

    def kl(self, first: tf.Tensor, second: tf.Tensor) -> tf.Tensor:
        """KL(first || second), of two sets of logits."""


class Categorical:
    def draw(self, logits: Array, rng: np.random.Generator) -> tuple[Array, Array]:
        logps = log_probabilities(logits)
        actions = sample(np.exp(logps), rng.random(len(logits)))
        return actions, -logps[np.arange(len(logits)), actions].astype(np.float32)

    def likeliest(self, logits: Array) -> Array:
        actions: Array = logits.argmax(axis=-1)
        return actions

    def judge(self, logits: tf.Tensor, actions: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        logps = tf.nn.log_softmax(logits)
        entropy = -tf.reduce_sum(tf.exp(logps) * logps, axis=1)
        return tf.reduce_sum(logps * tf.one_hot(actions, logps.shape[1]), 1), entropy

    def kl(self, first: tf.Tensor, second: tf.Tensor) -> tf.Tensor:
        ours, theirs = tf.nn.log_softmax(first), tf.nn.log_softmax(second)
        return tf.reduce_sum(tf.exp(ours) * (ours - theirs), axis=1)


class Gaussian:
    """Independent dimensions. A row of logits is the means, then the log deviations."""

    def draw(self, logits: Array, rng: np.random.Generator) -> tuple[Array, Array]:
        means, log_stds = np.split(logits, 2, axis=-1)
        actions = (means + np.exp(log_stds) * rng.normal(size=means.shape)).astype(np.float32)
        squares = np.square((actions - means) / np.exp(log_stds))
        return actions, (squares / 2 + log_stds + np.float32(_HALF_LOG_TWO_PI)).sum(axis=-1)

    def likeliest(self, logits: Array) -> Array:
        return np.split(logits, 2, axis=-1)[0]

    def judge(self, logits: tf.Tensor, actions: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        means, log_stds = tf.split(logits, 2, axis=1)
        squares = tf.square((actions - means) / tf.exp(log_stds))
        logp = -tf.reduce_sum(squares / 2 + log_stds + _HALF_LOG_TWO_PI, axis=1)
        return logp, tf.reduce_sum(log_stds + _HALF_LOG_TWO_PI + 0.5, axis=1)

    def kl(self, first: tf.Tensor, second: tf.Tensor) -> tf.Tensor:
        (mean, log_std), (other, other_log_std) = tf.split(first, 2, 1), tf.split(second, 2, 1)
        spread = (tf.exp(2 * log_std) + tf.square(mean - other)) / tf.exp(2 * other_log_std)
        return tf.reduce_sum(other_log_std - log_std + (spread - 1) / 2, axis=1)


def log_probabilities(logits: Array) -> Array:
    shifted = logits.astype(np.float64) - logits.max(axis=-1, keepdims=True)
    result: Array = shifted - np.log(np.exp(shifted).sum(axis=-1, keepdims=True))
    return result


def sample(probabilities: Array, uniforms: Array) -> Array:
    """Invert each row's cumulative distribution at that row's number from [0, 1)."""
    actions: Array = (probabilities.cumsum(axis=-1)[:, :-1] <= uniforms[:, None]).sum(axis=-1)
    return actions
