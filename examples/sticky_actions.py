"""Sticky actions (Machado et al., arXiv 1709.06009): --addon sticky_actions:StickyActions

With some probability, the game repeats the previous action instead of taking the agent's action.
That changes the task, so test workers and evaluation use sticky actions too.
"""

import numpy as np

from train_procgen import Addon, EnvWrapper, option

NO_ACTION = -1  # at an episode's start, there is no action to repeat


class StickyActions(Addon):
    sticky_probability = option(0.25, "the probability of repeating the last action", low=0, high=1)
    wraps_evaluation = True

    def wrap_env(self, env, rng):
        return Sticky(env, rng, self.sticky_probability)


class Sticky(EnvWrapper):
    def __init__(self, env, rng, probability):
        super().__init__(env, rng)
        self.probability = probability
        self.state["previous"] = np.full(env.num_envs, NO_ACTION)

    def step(self, actions):
        previous = self.state["previous"]
        sticks = (self.rng.random(len(actions)) < self.probability) & (previous != NO_ACTION)
        actions = np.where(sticks, previous, actions)
        rewards, dones = self.env.step(actions)
        self.state["previous"] = np.where(dones, NO_ACTION, actions)
        return rewards, dones
