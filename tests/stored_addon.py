"""The add-on of a stored run in tests/data. That run's fingerprint depends on this file."""

import keras

from train_procgen import Addon


class Teacher(Addon):
    def setup(self):
        self.head = self.add_layer("head", keras.layers.Dense(1), [4])
        self.learner = self.add_learner("own", self.error, self.head.trainable, epsilon=0.1)

    def error(self, outputs, batch):
        return {"loss": (self.head(batch["obs"])[:, 0] - batch["returns"]) ** 2}

    def after_update(self, rollout):
        return self.learner.fit(rollout, epochs=1, minibatches=2, lr=0.1)
