"""PPO2's loss, per sample, so that a minibatch can be summed from micro-batches."""

from typing import Any, NamedTuple

import numpy as np

from train_procgen.arrays import Array
from train_procgen.config.training import PPOConfig
from train_procgen.parallel.backend import tf

STAT_NAMES = ("policy_loss", "value_loss", "policy_entropy", "approxkl", "clipfrac")


class Targets(NamedTuple):
    """What the loss needs of the rollout besides the frames: arrays or tensors, a row a sample."""

    actions: Any
    advantages: Any
    returns: Any
    values: Any  # as the rollout estimated them
    neglogps: Any  # of `actions`, in the rollout
    dropout_keys: Any = None

    def take(self, rows: Array | slice) -> "Targets":
        return Targets(*(None if column is None else column[rows] for column in self))


def ppo_loss(
    logits: tf.Tensor, values: tf.Tensor, old: Targets, cliprange: tf.Tensor, config: PPOConfig
) -> tuple[tf.Tensor, tf.Tensor]:
    """The loss as [sample], and the terms of STAT_NAMES as [5, sample].

    ratio   = exp(old neglogp - neglogp)
    policy  = max(-advantage * ratio, -advantage * clip(ratio, 1 ± cliprange))
    value   = max((value - return)², (old value moved by at most cliprange - return)²) / 2
    loss    = policy - ent_coef * entropy + vf_coef * value
    """
    logps = tf.nn.log_softmax(logits)
    entropy = -tf.reduce_sum(tf.exp(logps) * logps, axis=1)
    log_ratio = old.neglogps + tf.reduce_sum(logps * tf.one_hot(old.actions, logps.shape[1]), 1)
    ratio = tf.exp(log_ratio)
    clipped_ratio = tf.clip_by_value(ratio, 1 - cliprange, 1 + cliprange)
    policy = tf.maximum(-old.advantages * ratio, -old.advantages * clipped_ratio)

    error = tf.square(values - old.returns)
    if config.clip_vf:
        moved = old.values + tf.clip_by_value(values - old.values, -cliprange, cliprange)
        error = tf.maximum(error, tf.square(moved - old.returns))
    value = error / 2

    approxkl = tf.square(log_ratio) / 2
    clipped = tf.cast(tf.abs(ratio - 1) > cliprange, tf.float32)
    loss = policy - config.ent_coef * entropy + config.vf_coef * value
    return loss, tf.stack([policy, value, entropy, approxkl, clipped])


def stats_without_a_pass(old: Targets) -> Array:
    """STAT_NAMES for weights that have not moved since the rollout: a test worker's columns.

    The ratio is 1. The sampled actions' mean neglogp is an unbiased estimate of the entropy.
    """
    value_loss = np.square(old.values - old.returns).mean() / 2
    return np.array([-old.advantages.mean(), value_loss, old.neglogps.mean(), 0, 0])
