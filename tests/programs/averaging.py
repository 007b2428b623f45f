"""Under mpiexec -np 2: one step on other data on each rank. Prints both ranks' weights."""

import json
from contextlib import redirect_stdout
from types import SimpleNamespace

import numpy as np

from train_procgen import Addon, learn
from train_procgen.runtime.backend import tf
from train_procgen.runtime.ranks import Ranks

world, layers, weights = Ranks(), tf.keras.layers, {}
frames = np.full((2, 1, 1, 1), (10, 30)[world.rank], np.uint8)


def trunk():
    return tf.keras.Sequential([layers.Flatten(), layers.BatchNormalization(momentum=0.5)])


class Bias(layers.Layer):
    def build(self, _shape):
        self.bias = self.add_weight((1,), "zeros", name="bias")

    def call(self, x):
        return x * 0 + self.bias


class Own(Addon):
    def setup(self):
        self.bias = self.add_layer("own", Bias(), [1])
        self.learner = self.add_learner("own", self.error, self.bias.trainable)

    def error(self, _outputs, batch):
        return {"loss": tf.square(self.bias(batch["target"]) - batch["target"])[:, 0]}

    def after_update(self, _rollout):
        self.learner.step({"target": np.full((2, 1), (-1.0, 3.0)[world.rank])}, lr=0.1)
        # Read them here: after the update, every rank gets rank 0's in any case.
        weights.update({name: w.tolist() for name, w in self.network.get_weights().items()})


env = SimpleNamespace(ob_space=frames[0], ac_space=SimpleNamespace(n=2), act=lambda actions: None)
env.observe = lambda: (np.zeros(2), frames, np.ones(2, bool))
options = {"total_timesteps": 2, "nsteps": 1, "nminibatches": 1, "noptepochs": 1}
with redirect_stdout(None):
    learn(network=trunk, env=env, addon=Own, training_mode=True, precision="float32", **options)
if everyone := world.gather(weights):
    print(json.dumps(everyone))
