"""Epsilon-greedy exploration around the policy: --addon epsilon_greedy:EpsilonGreedy

With probability epsilon the action is drawn uniformly, and otherwise from the policy. PPO trains
that mixture, so its ratios are right. Test workers and evaluation use the policy alone.
"""

import tensorflow as tf

from train_procgen import Addon, option


class EpsilonGreedy(Addon):
    epsilon = option(0.1, "the probability of a uniform action at the start", low=0, high=1)
    epsilon_decay = option(0.995, "the factor by which each update lowers epsilon", low=0, high=1)

    def setup(self):
        self.state["epsilon"] = self.epsilon

    def action_logits(self, logits):
        epsilon, count = self.state["epsilon"], self.network.num_actions
        if logits.shape[1] != count:
            raise ValueError("EpsilonGreedy needs discrete actions")
        return tf.math.log((1 - epsilon) * tf.nn.softmax(logits) + epsilon / count + 1e-30)

    def after_update(self, rollout):
        columns = {"epsilon": self.state["epsilon"]}
        self.state["epsilon"] *= self.epsilon_decay
        return columns
