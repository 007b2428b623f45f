"""An agent at a batch of games, carrying the LSTM's states from step to step."""

from collections.abc import Callable

import numpy as np

from train_procgen.arrays import Array
from train_procgen.parallel.stopping import never
from train_procgen.ppo2.agent import Agent
from train_procgen.ppo2.engines import Poll
from train_procgen.ppo2.rollouts import Collector, Rollout


def forgetting(states: Array | None, masks: Array) -> Array | None:
    """Zero the states of the games whose episode has just begun."""
    return None if states is None else states * (1 - np.asarray(masks, np.float32))[:, None]


class Player:
    """Without `training`, dropout is off."""

    def __init__(
        self,
        agent: Agent,
        collector: Collector,
        *,
        training: bool,
        rng: np.random.Generator | None = None,
    ) -> None:
        self.states = agent.first_states(collector.count)
        self._agent, self._collector, self._training, self._rng = agent, collector, training, rng

    def play(self, poll: Poll = never, scale: Callable[[Array], Array] | None = None) -> Rollout:
        """Without `scale`, observations are scaled by the policy's statistics as they are."""
        scale = scale or self._agent.policy.scale
        return self._collector.collect(self._act, self._value, poll, scale)

    def _act(self, frames: Array, masks: Array) -> tuple[Array, Array, Array]:
        actions, values, self.states, neglogps = self._agent.act(
            frames, forgetting(self.states, masks), training=self._training, rng=self._rng
        )
        return actions, values, neglogps

    def _value(self, observations: Array, masks: Array) -> Array:
        frames, states = self._agent.policy.scale(observations), forgetting(self.states, masks)
        return self._agent.value(frames, states, training=self._training)
