"""Decoupled Advantage Actor-Critic (Raileanu and Fergus, arXiv 2102.10330), as in their code.

The policy and the value each have a trunk and an optimizer. In place of the value, the policy's
features learn to predict the advantage, which depends less on the level than the value does.
"""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

import numpy as np

from train_procgen.methods.base import option
from train_procgen.methods.ppo2 import PPO2, policy_terms, value_loss
from train_procgen.runtime.backend import tf

if TYPE_CHECKING:
    from train_procgen.arrays import Batch, Metrics
    from train_procgen.core.learner import Terms
    from train_procgen.networks.network import Outputs


class DAAC(PPO2):
    """Rewards are scaled, and advantages estimated, as in PPO2.

    docs/hooks.md lists the members that a subclass may override.
    """

    daac_value_epochs: int = option(9, "epochs of each update of the value network", low=1)
    daac_value_interval: int = option(1, "updates between those of the value network", low=1)
    daac_advantage_coef: float = option(0.25, "the weight of the advantage loss", low=0)

    defaults = dict(nsteps=256, nminibatches=8, noptepochs=1, lr=5e-4, gamma=0.999, ent_coef=0.01)
    defaults |= dict(optimizer="torch_adam")
    unsupported = (
        *("lstm", "policy_loss", "standardize_advantages", "target_kl"),
        *("vf_coef", "clip_vf"),
    )

    @property
    def value_network(self) -> str:
        return "separate"

    def setup(self) -> None:
        network, orthogonal = self.network, tf.keras.initializers.Orthogonal
        for name, variable in network.variables.items():
            if name.removeprefix("value/").startswith("layer_") and len(variable.shape) == 2:
                variable.assign(orthogonal(math.sqrt(2))(variable.shape))  # IMPALA's dense layers
        head = tf.keras.layers.Dense(1, kernel_initializer=orthogonal())
        self.advantage_head = self.add_layer(
            "adv", head, [network.latent_size + network.num_actions]
        )
        # The value's learner takes its variables first, and the policy's gets all the others.
        self.value_learner = self.add_learner(
            "value", self.value_network_loss, network.value_variables, addons=True
        )
        self.learner = self.add_learner("policy", self.loss, addons=True)
        self.state["updates"] = 0

    def update(self, rollout: Batch) -> Metrics:
        config, lr = self.config, self.current("lr")
        batch = self.standardize(rollout) | {n: self.current(n) for n in ("cliprange", "ent_coef")}
        metrics = self.update_policy(batch)
        if self.state["updates"] % self.daac_value_interval == 0:
            metrics |= self.value_learner.fit(
                batch, epochs=self.daac_value_epochs, minibatches=config.nminibatches, lr=lr
            )
        self.state["updates"] += 1
        return metrics

    def update_policy(self, batch: Batch) -> Metrics:
        """Train the policy's network on a standardized rollout that has the loss's scalars."""
        epochs, minibatches = self.config.noptepochs, self.config.nminibatches
        return self.learner.fit(
            batch, epochs=epochs, minibatches=minibatches, lr=self.current("lr")
        )

    def standardize(self, rollout: Batch) -> Batch:
        """Normalize the advantages of this rank's whole rollout, by their sample deviation."""
        advantages = rollout["advantages"]
        deviation = advantages.std(ddof=1) + np.float32(1e-5)
        return rollout | {"advantages": (advantages - advantages.mean()) / deviation}

    def predicted_advantages(self, outputs: Outputs, actions: tf.Tensor) -> tf.Tensor:
        if actions.dtype.is_integer:
            actions = tf.one_hot(actions, self.network.num_actions)
        return self.advantage_head(tf.concat([outputs.latent, actions], axis=1))[:, 0]

    def loss(self, outputs: Outputs, batch: Batch) -> Terms:
        """The loss of the policy's network."""
        terms = policy_terms(outputs, batch)
        # Computing the entropy here fixes the order, and so the rounding, of the gradient's sum.
        bonus = batch["ent_coef"] * outputs.policy.entropy()
        predicted = self.predicted_advantages(outputs, batch["actions"])
        advantage_loss = tf.square(predicted - batch["advantages"])
        loss = terms["policy_loss"] - bonus + self.daac_advantage_coef * advantage_loss
        return {"loss": loss, "advantage_loss": advantage_loss, **terms}

    def value_network_loss(self, outputs: Outputs, batch: Batch) -> Terms:
        loss = value_loss(outputs, batch)
        return {"loss": loss, "value_loss": loss}
