"""A curriculum that adds levels as training goes on: --addon growing_levels:GrowingLevels

Each episode is on one of the first few of the run's levels, and their number grows with every
update until it reaches --num_levels. Test workers and evaluation play their usual levels.
"""

import numpy as np

from train_procgen import Addon, EnvWrapper, option


class GrowingLevels(Addon):
    first_levels = option(1, "the number of levels at the start", low=1)
    levels_per_update = option(1.0, "the number of levels that each update adds", low=0)

    def check(self):
        if self.config.num_levels < self.first_levels:
            raise ValueError("--num_levels must be at least --first_levels")

    def setup(self):
        self.state["updates"] = 0

    def levels(self):
        count = self.first_levels + int(self.levels_per_update * self.state["updates"])
        first = self.config.start_level
        return range(first, first + min(count, self.config.num_levels))

    def wrap_env(self, env, rng):
        return AmongLevels(env, rng, self.levels)

    def after_update(self, rollout):
        columns = {"curriculum/levels": len(self.levels())}
        self.state["updates"] += 1
        return columns


class AmongLevels(EnvWrapper):
    def __init__(self, env, rng, levels):
        super().__init__(env, rng)
        self.levels = levels
        self.choose(range(self.num_envs))

    def choose(self, indices):
        for index in indices:
            levels = self.levels()
            self.env.set_level(index, self.rng.integers(levels.start, levels.stop))

    def step(self, actions):
        rewards, dones = self.env.step(actions)
        self.choose(np.flatnonzero(dones))
        return rewards, dones
