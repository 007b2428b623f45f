"""An inverse-dynamics head: --addon inverse_dynamics:InverseDynamics

From the features of two consecutive frames, the head predicts the action between them. The head's
loss also trains the policy's trunk, which learns features of what the agent can control.
"""

import keras
import tensorflow as tf

from train_procgen import Addon, option


class InverseDynamics(Addon):
    inverse_coef = option(0.1, "the weight of the inverse-dynamics loss", low=0)
    needs = ("next_obs",)

    def setup(self):
        head = keras.Sequential(
            [keras.layers.Dense(256, "relu"), keras.layers.Dense(self.network.num_actions)]
        )
        self.head = self.add_layer("inverse", head, [2 * self.network.latent_size])

    def loss(self, outputs, batch):
        following = outputs.forward(batch["next_obs"])
        logits = self.head(tf.concat([outputs.latent, following.latent], axis=1))
        error = tf.nn.sparse_softmax_cross_entropy_with_logits(batch["actions"], logits)
        error = tf.where(batch["dones"], 0.0, error)  # after a done, next_obs is a new episode
        return {"loss": self.inverse_coef * error, "inverse_dynamics": error}
