"""Colour cutout, as in RAD (Laskin et al., arXiv 2004.14990): --addon rad:RAD

A rectangle of one colour covers part of each environment's frames, and changes with each rollout.
The agent acts and trains on the altered frames. Test workers and evaluation see unaltered frames.
"""

from train_procgen import Addon, EnvWrapper


class RAD(Addon):
    def wrap_env(self, env, rng):
        return ColourCutout(env, rng, period=self.config.nsteps)


class ColourCutout(EnvWrapper):
    def __init__(self, env, rng, period):
        super().__init__(env, rng)
        self.period = period
        self.state["steps"] = 0
        self.draw()

    def draw(self):
        self.state["sizes"] = self.rng.integers(7, 22, (self.num_envs, 2))
        self.state["colours"] = self.rng.integers(0, 255, (self.num_envs, 3))

    def step(self, actions):
        self.state["steps"] += 1
        if self.state["steps"] % self.period == 0:
            self.draw()
        return self.env.step(actions)

    def observation(self, obs):
        obs = obs.copy()
        for index, (height, width) in enumerate(self.state["sizes"]):
            top, left = 12 + height, 24 + width
            obs[index, top : top + height, left : left + width] = self.state["colours"][index]
        return obs
