"""Delayed-Critic Policy Gradient (Moon et al., arXiv 2210.09960): --algorithm dcpg:DCPG

PPG with one network, whose value learns only in the auxiliary phase. The policy phase holds the
value where the rollout had it. The auxiliary minibatches are PPG's, of whole sequences.
"""

import math

import tensorflow as tf

from train_procgen import DAAC, PPG, PPO2, policy_terms


class DCPG(PPG):
    defaults = PPG.defaults | dict(ppg_architecture="shared", max_grad_norm=0.5)
    optimizer_epsilon = 1e-5

    # Its authors scale rewards as PPO does, and standardize and shuffle as DAAC does.
    advantages = PPO2.advantages
    standardize = DAAC.standardize
    update_policy = DAAC.update_policy

    def setup(self):
        super().setup()
        orthogonal = tf.keras.initializers.Orthogonal(math.sqrt(2))
        for name, variable in self.network.variables.items():
            if name.startswith("layer_") and variable.shape.rank == 2:  # IMPALA's dense layer
                variable.assign(orthogonal(variable.shape))

    def initial_norm(self, name):
        return None

    def loss(self, outputs, batch):
        terms = policy_terms(outputs, batch)
        drift = tf.square(outputs.values - batch["values"]) / 2
        bonus = batch["ent_coef"] * terms["policy_entropy"]
        loss = terms["policy_loss"] - bonus + self.config.vf_coef * drift
        return {"loss": loss, "value_drift": drift, **terms}
