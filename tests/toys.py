"""Small agents and toy games for tests that run in this process."""

import shutil
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

from train_procgen import Addon, Model
from train_procgen.core.worker import make_worker
from train_procgen.methods.agent import Agent
from train_procgen.methods.parts import make_method
from train_procgen.networks.compute import CPU, Compute
from train_procgen.networks.kernel.library import usable_builds
from train_procgen.networks.spec import NetworkSpec
from train_procgen.runtime.ranks import Ranks
from train_procgen.runtime.workers import WorkerGroup
from train_procgen.settings.resolve import resolve
from train_procgen.settings.user_code import UserCode
from train_procgen.training.trainer import Trainer

needs_kernel = pytest.mark.skipif(
    not shutil.which("cc") and not usable_builds(), reason="needs a C compiler"
)
SMALL = NetworkSpec(depths=(3,), latent=4)
# Every way of computing, whichever of them this CPU would choose.
PATHS = {
    "direct": {},
    "native": {"kernel": "native", "instructions": next(iter(usable_builds()), None)},
    "xla": {"xla": True, "microbatch_size": None},
    "bfloat16": {"precision": "bfloat16"},
}


def addon(**members):
    return type("Mine", (Addon,), members)


def make_agent(path="direct", *, weights=None, spec=None, config=None, ranks=None, **compute):
    """`config` is a dict of settings, and `compute` overrides the path's."""
    base = {"device": CPU, "precision": "float32", "threads": 1, "microbatch_size": 16}
    hardware = Compute(**base | {"xla": False} | PATHS[path] | compute)
    run, spec = resolve([{"seed": 0}, config or {}], 1), spec or NetworkSpec()
    method, group = make_method(run, spec.spaces), WorkerGroup(ranks or Ranks.alone())
    spec = replace(spec, **method.heads)
    agent = Agent(make_worker(run.config, spec, group, run.code.trunk, compute=hardware), method)
    if weights:
        agent.worker.network.set_weights(weights)
    return agent


def make_trainer(path, config, env=None, **options):
    return Trainer(
        make_agent(path, config=config, **options), resolve([{"seed": 0}, config], 1), env
    )


def model_around(agent, **code):
    return Model.__new__(Model)._adopt(agent.worker, agent, UserCode(code), {}, [])


def outputs_of(agent, obs, dropout_keys=None):
    """The logits and the value of each observation, side by side."""
    return np.column_stack(
        agent.worker.policy.forward({"obs": obs, "dropout_keys": dropout_keys})[:2]
    )


def gradient_of(agent, minibatch, learner="policy"):
    """The gradient by variable, and the logged terms in order."""
    learner = agent.learners[learner]
    sizes = [np.prod(variable.shape) for variable in learner.variables.values()]
    *parts, terms = np.split(np.asarray(learner.gradient(minibatch)), np.cumsum(sizes))
    return dict(zip(learner.variables, parts, strict=True)), terms


def joined(arrays):
    return np.concatenate([array.ravel() for array in arrays.values()])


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
    from train_procgen.runtime.backend import tf

    layers = tf.keras.layers
    return tf.keras.Sequential(
        [layers.Rescaling(1 / 255), layers.GlobalAveragePooling2D(), layers.Dense(16, "tanh")]
    )


class CueGame:
    """A channel lights up, then `delay` frames are dark. At the last, press that channel's number.

    Dark frames are all alike and the cue is drawn fairly, so no memoryless policy earns over 1/2.
    """

    def __init__(self, num=16, seed=0, delay=1):
        self.num, self._delay, self._rng = num, delay, np.random.default_rng(seed)
        self.ob_space, self.ac_space = SimpleNamespace(shape=(1, 1, 2)), SimpleNamespace(n=2)
        self._cues, self._rewards = self._rng.integers(2, size=num), np.zeros(num, np.float32)
        self._time = 0

    def observe(self):
        lit = 255 * np.eye(2, dtype=np.uint8)[self._cues] * (self._time == 0)
        return self._rewards, lit[:, None, None], np.full(self.num, self._time == 0)

    def act(self, actions):
        self._time = (self._time + 1) % (self._delay + 1)
        self._rewards = ((actions == self._cues) & (self._time == 0)).astype(np.float32)
        if self._time == 0:
            self._cues = self._rng.integers(2, size=self.num)
