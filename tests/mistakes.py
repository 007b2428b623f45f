"""Ordinary mistakes in a method. Each must work as its author meant, or be refused by name."""

import keras
import numpy as np
import tensorflow as tf

from train_procgen import PPO2, Addon, EnvWrapper

# Unnoticed, these would train as plain PPO.


class MisspeltHook(Addon):
    def reward(self, rollout):
        return -rollout["rewards"]


class Blind(EnvWrapper):
    def observations(self, obs):
        return obs * 0


class MisspeltWrapper(Addon):
    def wrap_env(self, env, rng):
        return Blind(env, rng)


class NoGradient(Addon):
    def loss(self, outputs, batch):
        return {"loss": tf.square(batch["values"])}


class OnlyLogs(Addon):
    """Logging alone is a fair use, so this one needs a line in the summary and no refusal."""

    def loss(self, outputs, batch):
        return {"aux_loss": tf.reduce_sum(tf.square(outputs.latent), 1)}


class IgnoresAddons(PPO2):
    """With --regularizer l2, or any add-on that has a loss."""

    def setup(self):
        self.learner = self.add_learner("policy", self.loss, prepare=self.standardize)


class WarmUp(Addon):
    def setup(self):
        self.state["coef"] = 0.0

    def loss(self, outputs, batch):
        return {"loss": self.state["coef"] * tf.reduce_sum(tf.square(outputs.latent), 1)}

    def after_update(self, rollout):
        self.state["coef"] += 10.0
        return {"coef": self.state["coef"]}


# These would resume to other weights than an unbroken run has.


class Popped(Addon):
    def setup(self):
        self.state["first"] = True

    def rewards(self, rollout):
        return rollout["rewards"] * (-1 if self.state.pop("first", False) else 1)


class PlainAttribute(Addon):
    def setup(self):
        self.count = 0

    def rewards(self, rollout):
        self.count += 1
        return rollout["rewards"] * (-1 if self.count > 2 else 1)


class OwnVariable(Addon):
    def setup(self):
        self.coef = tf.Variable(0.0, trainable=False)

    def loss(self, outputs, batch):
        return {"loss": self.coef * tf.reduce_sum(tf.square(outputs.latent), 1)}

    def after_update(self, rollout):
        return {"coef": float(self.coef.assign_add(10.0))}


class Float32(Addon):
    def setup(self):
        self.state["total"] = np.float32(0)

    def after_update(self, rollout):
        self.state["total"] += type(self.state["total"])(0.1)
        return {"total": self.state["total"]}


class LateKerasOptimizer(Addon):
    def setup(self):
        self.optimizer, self.bias = keras.optimizers.Adam(0.1), self.network.variables["pi/b"]

    def after_update(self, rollout):
        gradient = tf.fill(self.bias.shape, rollout["values"].mean())
        self.optimizer.apply([gradient], [self.bias])


class KerasOptimizer(LateKerasOptimizer):
    def setup(self):
        super().setup()
        self.optimizer.build([self.bias])


# These would train on samples that do not line up.


class Transposed(PPO2):
    def advantages(self, rollout):
        estimates = super().advantages(rollout)
        return estimates | {"advantages": estimates["advantages"].T.copy()}


class DropsRows(Addon):
    """With a --microbatch_size that divides what is left."""

    def transform(self, minibatch, rng):
        return minibatch | {"obs": minibatch["obs"][16:]}


# These would end in a raw exception, or blame the learning rate.


class MisspeltFlag(Addon):
    unsupported = ("lstmm",)


class LossPerAction(Addon):
    def loss(self, outputs, batch):
        return {"loss": tf.reduce_mean(outputs.logits, 0)}


class NanReward(Addon):
    def rewards(self, rollout):
        return rollout["rewards"] * np.nan
