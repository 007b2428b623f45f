"""`Algorithm` and `Addon`: the two kinds of part that a method is made of."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, ClassVar

import numpy as np

from train_procgen.arrays import Batch, Metrics, State
from train_procgen.config.training import TrainConfig
from train_procgen.core.learner import Learner, Loss, Terms
from train_procgen.core.optimizers import Optimizer
from train_procgen.envs.vec_env import VecEnv
from train_procgen.networks.network import Outputs

if TYPE_CHECKING:
    from train_procgen.core.agent import Agent


class Part:
    """What an algorithm and an add-on have in common. The run saves and restores all of it.

    `state` and `env_state` are this rank's own dicts of arrays and JSON values. `env_state` is
    for what belongs to the episodes in progress: if a resume has to restart them, it keeps the
    values that `setup` gave it. `rng` is this rank's own random stream.
    """

    name: ClassVar[str]  # of its random stream, and of its state in a checkpoint
    needs: ClassVar[tuple[str, ...]] = ()  # entries that a batch has only on request

    def __init__(self, config: TrainConfig) -> None:
        self.config = config
        self.state: State = {}
        self.env_state: State = {}

    def _attach(self, agent: Agent) -> None:
        self._agent, self.network = agent, agent.network
        self.rng = agent.random_stream(self.name)
        self.setup()

    def setup(self) -> None:
        """Make this part's learners and its first state. It runs once on every rank."""

    def current(self, name: str) -> float:
        """The value of `lr` or `cliprange` for this update, with its schedule applied."""
        return float(self._agent.scheduled.get(name, getattr(self.config, name)))

    def add_learner(
        self, name: str, loss: Loss, *, prepare: Callable[[Batch], Batch] | None = None
    ) -> Learner:
        """Make a learner that minimises `loss`, and the add-ons' losses, over the network.

        `prepare` is the last change to each minibatch, after the add-ons' transforms.
        """
        agent, config, variables = self._agent, self.config, self.network.trainable
        optimizer = Optimizer(variables, agent.compute, config.optimizer, config.max_grad_norm)
        losses = [loss, *(addon.loss for addon in agent.addons)]
        transforms = [partial(addon.transform, rng=addon.rng) for addon in agent.addons]
        steps: list[Callable[[Batch], Batch]] = [*transforms, *filter(None, [prepare])]
        agent.learners[name] = Learner(agent, losses, variables, optimizer, steps, self.rng)
        return agent.learners[name]


class Algorithm(Part):
    """A learning algorithm. A run has exactly one."""

    name = "agent"  # it shuffles minibatches with the stream that samples the actions

    def advantages(self, rollout: Batch) -> Batch:
        """Compute "advantages" and "returns" as [env, step]. Test workers call this too."""
        raise NotImplementedError

    def update(self, rollout: Batch) -> Metrics:
        """Learn from a rollout that has its advantages and returns. Return columns for the log."""
        raise NotImplementedError

    def test_metrics(self, rollout: Batch) -> Metrics:
        """The columns that a test worker logs, as it never calls `update`."""
        return {}


class Addon(Part):
    """A change to the algorithm. A run has any number of them, and every hook is optional.

    The hooks run on the learners only.
    """

    def wrap_env(self, env: VecEnv, rng: np.random.Generator) -> VecEnv:
        """Return an `EnvWrapper` around the environment."""
        return env

    def transform(self, minibatch: Batch, rng: np.random.Generator) -> Batch:
        """Change a minibatch of NumPy arrays before its gradient is taken."""
        return minibatch

    def loss(self, outputs: Outputs, batch: Batch) -> Terms:
        """Return named terms. The one named "loss" is minimised, and the others are logged."""
        return {}

    def after_update(self, rollout: Batch) -> Metrics:
        """Return columns for the log. The rollout has its advantages and returns."""
        return {}
