"""Random network distillation (Burda et al., arXiv 1810.12894), simplified: --addon rnd:RND

A predictor learns to match a fixed random network. The prediction error on the next frame is added
to the reward. Unlike in the paper, one value head covers both intrinsic and extrinsic rewards.
"""

import keras
import numpy as np
import tensorflow as tf

from train_procgen import Addon, option


def encoder(trainable):
    layers = [
        keras.layers.Rescaling(2 / 255, offset=-1),
        keras.layers.Conv2D(16, 8, strides=4, activation="leaky_relu"),
        keras.layers.Conv2D(32, 4, strides=2, activation="leaky_relu"),
        keras.layers.Flatten(),
        keras.layers.Dense(64),
    ]
    network = keras.Sequential(layers)
    network.trainable = trainable
    return network


class RND(Addon):
    rnd_coef = option(0.01, "the mean intrinsic reward at the start", low=0)
    rnd_lr = option(1e-4, "the predictor's learning rate", low=0)
    needs = ("next_obs",)

    def setup(self):
        self.target = self.add_layer("target", encoder(False), self.network.obs_shape)
        self.predictor = self.add_layer("predictor", encoder(True), self.network.obs_shape)
        self.learner = self.add_learner("rnd", self.predictor_loss, self.predictor.trainable)
        self.errors_of = self.compile(self.error)

    def error(self, outputs, batch):
        frames = batch["next_obs"]
        return tf.reduce_mean(tf.square(self.predictor(frames) - self.target(frames)), axis=1)

    def predictor_loss(self, outputs, batch):
        error = self.error(outputs, batch)
        return {"loss": error, "rnd": error}

    def rewards(self, rollout):
        errors = self.errors_of(rollout)
        if "scale" not in self.state:  # set in the first rollout, and equal on all learners
            self.state["scale"] = float(np.mean(self.gather(errors.mean())))
        self.bonus = self.rnd_coef * errors / self.state["scale"]
        return rollout["rewards"] + self.bonus

    def after_update(self, rollout):
        batch, minibatches = {"next_obs": rollout["next_obs"]}, self.config.nminibatches
        metrics = self.learner.fit(batch, epochs=1, minibatches=minibatches, lr=self.rnd_lr)
        return metrics | {"rnd/intrinsic_reward": self.bonus.mean()}
