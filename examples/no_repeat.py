"""An acting rule with memory: --addon no_repeat:NoRepeat

An agent that meets the same frame again is stuck, or going in a circle. So each time that it has
tried an action at a frame, that action's logit is lower at that frame for the rest of the episode.
"""

import zlib

from train_procgen import Addon, EnvWrapper, option


class NoRepeat(Addon):
    repeat_penalty = option(3.0, "what each earlier try at this frame takes from a logit", low=0)
    wraps_evaluation = True

    def wrap_env(self, env, rng):
        return Remember(env, rng, self.repeat_penalty)


class Remember(EnvWrapper):
    def __init__(self, env, rng, penalty):
        super().__init__(env, rng)
        self.penalty = penalty
        self.state["tried"] = [{} for _ in range(env.num_envs)]  # the actions, by frame

    def logits(self, logits):
        self.frames = [zlib.crc32(frame.tobytes()) for frame in self.env.obs]
        for row, tried, frame in zip(logits, self.state["tried"], self.frames, strict=True):
            for action in tried.get(frame, ()):
                row[action] -= self.penalty
        return logits

    def step(self, actions):
        rewards, dones = self.env.step(actions)
        for index, tried in enumerate(self.state["tried"]):
            tried.setdefault(self.frames[index], []).append(int(actions[index]))
            if dones[index]:
                tried.clear()
        return rewards, dones
