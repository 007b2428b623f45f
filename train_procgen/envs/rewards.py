"""Scales rewards for learning, as baselines' VecNormalize does."""

import numpy as np

from train_procgen.arrays import Array, State
from train_procgen.moments import Moments


class RewardScaler:
    """Divides rewards by the running deviation of the discounted return, and clips them to ±10."""

    def __init__(self, games: int, gamma: float) -> None:
        self._gamma = gamma
        self._returns = np.zeros(games)
        self._moments = Moments()

    def scale(self, rewards: Array, ended: Array) -> Array:
        self._returns = self._gamma * self._returns + rewards
        self._moments = self._moments.pooled(Moments.of(self._returns))
        self._returns[ended] = 0
        return self._moments.in_deviations(rewards)

    def export_state(self) -> State:
        return {"moments": list(map(float, self._moments)), "returns": self._returns.copy()}

    def restore_state(self, state: State, *, mid_episode: bool) -> None:
        self._moments = Moments(*state["moments"])
        if mid_episode:
            self._returns = state["returns"].copy()
