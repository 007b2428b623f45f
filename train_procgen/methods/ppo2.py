"""Proximal Policy Optimization, as baselines' ppo2 computes it (arXiv 1707.06347).

A2C is a setting of it: the plain policy loss, one epoch of one minibatch, and RMSprop.
"""

from __future__ import annotations

import numpy as np

from train_procgen.arrays import Array, Batch, Metrics, State
from train_procgen.core.learner import Terms
from train_procgen.methods.base import Algorithm
from train_procgen.networks.moments import Moments
from train_procgen.networks.network import Outputs
from train_procgen.runtime.backend import tf


class PPO2(Algorithm):
    """The run calls `advantages` and then `update` once for each rollout."""

    def setup(self) -> None:
        self.learner = self.add_learner("policy", self.loss, addons=True, prepare=self.standardize)

    def advantages(self, rollout: Batch) -> Batch:
        """Scale the rewards, and estimate advantages and returns from them."""
        config, rewards = self.config, rollout["rewards"]
        if config.scale_rewards:
            rewards = scale_rewards(rollout, config.reward_gamma, self.state, self.env_state)
        return gae(rollout | {"rewards": rewards}, config.gamma, config.lam)

    def update(self, rollout: Batch) -> Metrics:
        """Take a step on each of `nminibatches` shuffled minibatches, `noptepochs` times over."""
        config, target_kl = self.config, self.config.target_kl
        return self.learner.fit(
            rollout | {name: self.current(name) for name in ("cliprange", "ent_coef")},
            epochs=config.noptepochs,
            minibatches=config.nminibatches,
            lr=self.current("lr"),
            stop=(lambda terms: terms["approxkl"] > target_kl) if target_kl else None,
        )

    def standardize(self, minibatch: Batch) -> Batch:
        """Give the advantages a mean of 0 and a deviation of 1 within this rank's minibatch."""
        advantages = minibatch["advantages"]
        if self.config.standardize_advantages:
            advantages = (advantages - advantages.mean()) / (advantages.std() + np.float32(1e-8))
        return minibatch | {"advantages": advantages}

    def loss(self, outputs: Outputs, batch: Batch) -> Terms:
        """The loss of each sample, and the terms to log.

        `outputs` are those of the present weights, and `batch` has what the rollout recorded.
        """
        config = self.config
        terms = policy_terms(outputs, batch, clipped=config.policy_loss == "clipped")
        value = value_loss(outputs, batch, clipped=config.clip_vf)
        bonus = batch["ent_coef"] * terms["policy_entropy"]
        loss = terms["policy_loss"] - bonus + config.vf_coef * value
        return {"loss": loss, "value_loss": value, **terms}

    def test_metrics(self, rollout: Batch) -> Metrics:
        """A test worker's loss terms, read off the rollout, as its weights have not moved.

        The ratio is then 1, and the sampled actions' mean neglogp estimates the entropy.
        """
        advantages, neglogps = self.standardize(rollout)["advantages"], rollout["neglogps"]
        policy_loss = advantages * neglogps if self.config.policy_loss == "plain" else -advantages
        return {
            "loss/policy_loss": float(policy_loss.mean()),
            "loss/value_loss": float(np.square(rollout["values"] - rollout["returns"]).mean() / 2),
            "loss/policy_entropy": float(neglogps.mean()),
            "loss/approxkl": 0.0,
            "loss/clipfrac": 0.0,
        }


def policy_terms(outputs: Outputs, batch: Batch, clipped: bool = True) -> Terms:
    """PPO's policy loss and the figures that go with it, each as [sample].

        ratio       = probability of the action now / its probability in the rollout
        policy_loss = -min(advantage * ratio, advantage * clip(ratio, 1 ± cliprange))

    Unless it is `clipped`, the loss is the plain policy gradient's: -advantage * log probability.
    `batch` needs "actions", "neglogps", "advantages" and the scalar "cliprange".
    """
    cliprange, advantages = batch["cliprange"], batch["advantages"]
    entropy = outputs.policy.entropy()
    logp = outputs.policy.log_prob(batch["actions"])
    log_ratio = batch["neglogps"] + logp
    ratio = tf.exp(log_ratio)
    if clipped:
        clipped_ratio = tf.clip_by_value(ratio, 1 - cliprange, 1 + cliprange)
        policy_loss = tf.maximum(-advantages * ratio, -advantages * clipped_ratio)
    else:
        policy_loss = -advantages * logp
    return {
        "policy_loss": policy_loss,
        "policy_entropy": entropy,
        "approxkl": tf.square(log_ratio) / 2,
        "clipfrac": tf.cast(tf.abs(ratio - 1) > cliprange, tf.float32),
    }


def value_loss(outputs: Outputs, batch: Batch, clipped: bool = True) -> tf.Tensor:
    """Half the squared error of the value, as [sample].

    If it is `clipped`, the value gains nothing by moving further than "cliprange" from the
    rollout's "values". `batch` needs those two and "returns".
    """
    error = tf.square(outputs.values - batch["returns"])
    if clipped:
        cliprange = batch["cliprange"]
        change = tf.clip_by_value(outputs.values - batch["values"], -cliprange, cliprange)
        error = tf.maximum(error, tf.square(batch["values"] + change - batch["returns"]))
    return error / 2


def scale_rewards(rollout: Batch, gamma: float, state: State, env_state: State) -> Array:
    """Scale the rewards as baselines' VecNormalize does, and return them as [env, step].

    Each is divided by the running deviation of the discounted return, and clipped to ±10. The
    running moments are kept in `state`, and each environment's return so far in `env_state`.
    """
    rewards, dones = rollout["rewards"], rollout["dones"]
    moments = Moments(*state.get("return_moments", ()))
    returns = env_state.get("returns", np.zeros(len(rewards)))
    scaled = np.empty(rewards.shape, np.float32)
    for t in range(rewards.shape[1]):
        returns = gamma * returns + rewards[:, t]
        moments = moments.pooled(Moments.of(returns))
        scaled[:, t] = moments.in_deviations(rewards[:, t])
        returns[dones[:, t]] = 0
    state["return_moments"], env_state["returns"] = list(map(float, moments)), returns
    return scaled


def gae(rollout: Batch, gamma: float, lam: float) -> Batch:
    """Generalized advantage estimation (arXiv 1506.02438): "advantages" and "returns".

        delta[t]     = reward[t] + gamma * value[t + 1] - value[t]
        advantage[t] = delta[t] + gamma * lam * advantage[t + 1]
        return[t]    = advantage[t] + value[t]

    Where step t ended an episode, both terms in t + 1 are dropped. If a time limit ended it, the
    discounted value of its last observation is added to the reward.
    """
    values, next_values = rollout["values"], rollout["next_values"]
    rewards = np.float32(rollout["rewards"]) + gamma * rollout["final_values"]
    returns, advantage = np.empty(values.shape, np.float32), np.zeros(len(values))
    for t in reversed(range(values.shape[1])):
        discount = gamma * ~rollout["dones"][:, t]
        delta = rewards[:, t] + discount * next_values[:, t] - values[:, t]
        advantage = delta + discount * lam * advantage
        returns[:, t] = np.float32(advantage) + values[:, t]
    # baselines trains on this difference, which rounds differently from `advantage` itself.
    return {"advantages": returns - values, "returns": returns}
