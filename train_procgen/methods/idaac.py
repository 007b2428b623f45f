"""Invariant DAAC (Raileanu and Fergus, arXiv 2102.10330), as its authors' code computes it.

A discriminator learns to tell, from the policy's features, which of two frames of one level came
later in its episode. The policy's trunk learns to leave the discriminator guessing.
"""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

import numpy as np

from train_procgen.methods.base import option
from train_procgen.methods.daac import DAAC
from train_procgen.runtime.backend import tf

if TYPE_CHECKING:
    from train_procgen.arrays import Batch, Metrics
    from train_procgen.core.learner import Terms
    from train_procgen.networks.network import Outputs


class IDAAC(DAAC):
    """The value network, and the rest of the policy's loss, are DAAC's."""

    idaac_order_coef: float = option(0.001, "the weight of the adversarial order loss", low=0)
    idaac_hidden_units: int = option(0, "the discriminator's hidden units; 0 is linear", low=0)

    needs = ("level_seeds",)

    def setup(self) -> None:
        dense, orthogonal = tf.keras.layers.Dense, tf.keras.initializers.Orthogonal
        layers = [dense(2, kernel_initializer=orthogonal())]
        if units := self.idaac_hidden_units:
            layers.insert(0, dense(units, "relu", kernel_initializer=orthogonal(math.sqrt(2))))
        self.discriminator = self.add_layer(
            "order", tf.keras.Sequential(layers), [2 * self.network.latent_size]
        )
        self.order_learner = self.add_learner(
            "order", self.discriminator_loss, self.discriminator.trainable
        )
        super().setup()  # last, as the policy's learner takes all variables that are left
        self.env_state["episode_steps"] = np.zeros(self.config.num_envs, np.int64)

    def draw_pairs(self, rollout: Batch) -> Batch:
        """Give each frame a partner, drawn uniformly from the rollout's frames of its level.

        "partners" are indices into the flattened rollout, and "orders" is 1 where the partner has
        fewer steps since its episode began. Both are [env, step]. Call this once for each rollout.
        """
        dones = rollout["dones"]
        ages = np.empty(dones.shape, np.int64)
        for t in range(dones.shape[1]):
            ages[:, t] = self.env_state["episode_steps"]
            self.env_state["episode_steps"] = (ages[:, t] + 1) * ~dones[:, t]
        games = len(self.config.env_name.split(","))  # the environments take the games in turn
        levels = rollout["level_seeds"].astype(np.int64) * games
        levels += np.arange(len(levels))[:, None] % games
        by_level = np.argsort(levels, axis=None, kind="stable")
        ordered = levels.ravel()[by_level]
        first, end = ordered.searchsorted(levels, "left"), ordered.searchsorted(levels, "right")
        partners = by_level[self.rng.integers(first, end)]
        return {"partners": partners, "orders": np.float32(ages.ravel()[partners] < ages)}

    def update_policy(self, batch: Batch) -> Metrics:
        """On each minibatch, step the discriminator, and then the policy against the result."""
        config, lr, batch = self.config, self.current("lr"), batch | self.draw_pairs(batch)
        samples = {name: a.reshape(-1, *a.shape[2:]) for name, a in batch.items() if np.ndim(a)}
        logged = []
        for _ in range(config.noptepochs):
            for rows in self.rng.permutation(len(samples["obs"])).reshape(config.nminibatches, -1):
                minibatch = batch | {name: array[rows] for name, array in samples.items()}
                minibatch["partner_obs"] = samples["obs"][minibatch["partners"]]
                terms = self.order_learner.step(minibatch, lr=lr)
                logged.append(terms | self.learner.step(minibatch, lr=lr))
        return {name: float(np.mean([terms[name] for terms in logged])) for name in logged[0]}

    def order_log_probs(self, outputs: Outputs, batch: Batch) -> tf.Tensor:
        """The log-probabilities that the partner is earlier and that it is not, as [sample, 2]."""
        features = tf.concat([outputs.latent, outputs.forward(batch["partner_obs"]).latent], axis=1)
        return tf.nn.log_softmax(self.discriminator(features))

    def discriminator_loss(self, outputs: Outputs, batch: Batch) -> Terms:
        """The cross-entropy of the true order."""
        earlier, not_earlier = tf.unstack(self.order_log_probs(outputs, batch), axis=1)
        loss = -tf.where(batch["orders"] > 0, earlier, not_earlier)
        is_right = tf.cast(loss < math.log(2), tf.float32)
        return {"loss": loss, "discriminator_loss": loss, "discriminator_accuracy": is_right}

    def loss(self, outputs: Outputs, batch: Batch) -> Terms:
        """DAAC's loss, plus the discriminator's cross-entropy against a fair coin."""
        terms = super().loss(outputs, batch)
        order_loss = -tf.reduce_mean(self.order_log_probs(outputs, batch), axis=1)
        loss = terms["loss"] + self.idaac_order_coef * order_loss
        return terms | {"loss": loss, "order_loss": order_loss}
