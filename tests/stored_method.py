"""The method of a stored run in tests/data. That run's fingerprint depends on this file."""

import numpy as np

from train_procgen import PPO2, EnvWrapper


class Tired(EnvWrapper):
    def __init__(self, env, rng):
        super().__init__(env, rng)
        self.uses = np.zeros((env.num_envs, 2))

    def logits(self, logits):
        return logits - self.uses

    def step(self, actions):
        self.uses[np.arange(self.num_envs), actions] += 1
        return self.env.step(actions)


class Greedy(PPO2):
    greedy = True

    def wrap_env(self, env, rng):
        return Tired(env, rng)
