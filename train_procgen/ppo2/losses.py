"""PPO2's loss, per sample, so that a minibatch can be summed from micro-batches."""

from typing import Any, NamedTuple

import numpy as np

from train_procgen.arrays import Array
from train_procgen.config.algorithm import PPOConfig
from train_procgen.networks.actions import Distribution
from train_procgen.parallel.backend import tf


class Targets(NamedTuple):
    """What the loss needs of the rollout besides the frames: arrays or tensors, a row a sample."""

    actions: Any
    advantages: Any
    returns: Any
    values: Any  # as the rollout estimated them
    neglogps: Any  # of `actions`, in the rollout
    dropout_keys: Any = None
    seeds: Any = None  # for regularisers
    masks: Any = None  # for an LSTM: 1 where an episode begins
    states: Any = None  # for an LSTM: a row a *sequence*, of which the samples hold whole ones

    @classmethod
    def of(
        cls,
        returns: Array,
        actions: Array,
        values: Array,
        neglogps: Array,
        masks: Array | None = None,
        states: Array | None = None,
    ) -> "Targets":
        returns, values, neglogps = (np.asarray(a, np.float32) for a in (returns, values, neglogps))
        actions = np.asarray(actions, np.int32 if np.ndim(actions) == 1 else np.float32)
        masks = None if states is None else np.asarray(masks, np.float32)
        return cls(actions, returns - values, returns, values, neglogps, masks=masks, states=states)

    @property
    def sequence_length(self) -> int:
        return 1 if self.states is None else len(self.actions) // len(self.states)

    def take(self, rows: Array | slice) -> "Targets":
        states, length = self.states, self.sequence_length
        if states is not None:
            states = states[np.arange(len(self.actions))[rows][::length] // length]
        columns = (None if column is None else column[rows] for column in self[:-1])
        return Targets._make([*columns, states])


def ppo_loss(
    distribution: Distribution,
    logits: tf.Tensor,
    values: tf.Tensor,
    old: Targets,
    cliprange: tf.Tensor,
    config: PPOConfig,
) -> tuple[tf.Tensor, tf.Tensor]:
    """The loss as [sample], and the terms of STAT_NAMES as [5, sample].

    ratio   = exp(old neglogp - neglogp)
    policy  = max(-advantage * ratio, -advantage * clip(ratio, 1 ± cliprange))
              or, if plain, advantage * neglogp
    value   = max((value - return)², (old value moved by at most cliprange - return)²) / 2
    loss    = policy - ent_coef * entropy + vf_coef * value
    """
    logp, entropy = distribution.judge(logits, old.actions)
    log_ratio = old.neglogps + logp
    ratio = tf.exp(log_ratio)
    if config.policy_loss == "plain":
        policy = -old.advantages * logp
    else:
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


def stats_without_a_pass(old: Targets, config: PPOConfig) -> Array:
    """STAT_NAMES for weights that have not moved since the rollout: a test worker's columns.

    The ratio is 1. The sampled actions' mean neglogp is an unbiased estimate of the entropy.
    """
    policy = old.advantages * old.neglogps if config.policy_loss == "plain" else -old.advantages
    value_loss = np.square(old.values - old.returns).mean() / 2
    return np.array([policy.mean(), value_loss, old.neglogps.mean(), 0, 0])
