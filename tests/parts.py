"""Small agents and toy games for tests that run in this process."""

from types import SimpleNamespace

import numpy as np

from train_procgen.config.training import PPOConfig
from train_procgen.networks.spec import NetworkSpec
from train_procgen.parallel.compute import CPU, Compute
from train_procgen.parallel.ranks import Ranks
from train_procgen.parallel.team import Team
from train_procgen.ppo2.agent import Agent

# Every way of computing, whichever of them this CPU would choose.
PATHS = {
    "direct": {},
    "winograd": {"winograd": True},
    "xla": {"xla": True, "microbatch_size": None},
    "bfloat16": {"precision": "bfloat16"},
}


def make_agent(path="direct", *, weights=None, spec=None, config=None, **compute):
    base = {"precision": "float32", "threads": 1, "microbatch_size": 16}
    settings = base | {"xla": False, "winograd": False} | PATHS[path] | compute
    team = Team(Ranks.alone())
    agent = Agent(spec or NetworkSpec(), config or PPOConfig(), Compute(CPU, **settings), team, 0)
    if weights:
        agent.policy.set_weights(weights)
    return agent


class ColourGame:
    """One-step episodes, in gym3's interface: press the number of the channel that is lit."""

    def __init__(self, num=16, seed=0, side=8):
        self.num, self._rng = num, np.random.default_rng(seed)
        self.ob_space = {"rgb": SimpleNamespace(shape=(side, side, 3))}
        self.ac_space = SimpleNamespace(n=3)
        self._answers, self._rewards = self._rng.integers(3, size=num), np.zeros(num, np.float32)

    def observe(self):
        lit = 255 * np.eye(3, dtype=np.uint8)[self._answers]
        frames = np.broadcast_to(lit[:, None, None], (self.num, *self.ob_space["rgb"].shape))
        return self._rewards, {"rgb": frames.copy()}, np.ones(self.num, bool)

    def act(self, actions):
        self._rewards = (actions == self._answers).astype(np.float32)
        self._answers = self._rng.integers(3, size=self.num)


def small_network():
    from train_procgen.parallel.backend import tf

    layers = tf.keras.layers
    return tf.keras.Sequential(
        [layers.Rescaling(1 / 255), layers.GlobalAveragePooling2D(), layers.Dense(16, "tanh")]
    )
