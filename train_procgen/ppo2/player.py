"""An agent at a batch of games: it carries the LSTM's states, and learns observations' scale."""

from functools import reduce

import numpy as np

from train_procgen.arrays import Array
from train_procgen.moments import Moments
from train_procgen.parallel.stopping import never
from train_procgen.ppo2.agent import Agent
from train_procgen.ppo2.engines import Poll
from train_procgen.ppo2.rollouts import Collector, Rollout


def forgetting(states: Array | None, masks: Array) -> Array | None:
    """Zero the states of the games whose episode has just begun."""
    return None if states is None else states * (1 - np.asarray(masks, np.float32))[:, None]


class Player:
    """Without `training`, dropout is off and the statistics of observations stay as they are."""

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
        self._adapts = training and agent.team.is_learner and agent.policy.spec.normalize_obs

    def play(self, poll: Poll = never) -> Rollout:
        self._before, self._seen = self._agent.policy.moments, list[Moments]()
        return self._collector.collect(self._act, self._value, poll, self._prepare)

    def pool_observations(self) -> None:
        """Collective over the learners: each takes in what the others saw in the last rollout."""
        learners = self._agent.team.peers
        if self._adapts and learners.size > 1:
            everyone = learners.exchange(reduce(Moments.pooled, self._seen))
            self._agent.policy.moments = reduce(Moments.pooled, everyone, self._before)

    def _prepare(self, observations: Array) -> Array:
        policy = self._agent.policy
        if self._adapts:
            self._seen.append(Moments.of(observations))
            policy.moments = policy.moments.pooled(self._seen[-1])
        return policy.scale(observations)

    def _act(self, frames: Array, masks: Array) -> tuple[Array, Array, Array]:
        actions, values, self.states, neglogps = self._agent.act(
            frames, forgetting(self.states, masks), training=self._training, rng=self._rng
        )
        return actions, values, neglogps

    def _value(self, observations: Array, masks: Array) -> Array:
        frames, states = self._agent.policy.scale(observations), forgetting(self.states, masks)
        return self._agent.value(frames, states, training=self._training)
