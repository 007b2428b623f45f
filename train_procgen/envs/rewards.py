"""Scales rewards for learning, as baselines' VecNormalize does."""

import numpy as np

from train_procgen.arrays import Array, State


class RewardScaler:
    """Divides rewards by the running deviation of the discounted return, and clips them to ±10."""

    def __init__(self, games: int, gamma: float) -> None:
        self._gamma = gamma
        self._returns = np.zeros(games)
        self._mean, self._variance, self._count = 0.0, 1.0, 1e-4

    def scale(self, rewards: Array, ended: Array) -> Array:
        self._returns = self._gamma * self._returns + rewards
        self._absorb(self._returns)
        self._returns[ended] = 0
        scaled: Array = rewards.astype(np.float64) / np.sqrt(self._variance + 1e-8)
        return scaled.clip(-10, 10)

    def _absorb(self, batch: Array) -> None:
        """Chan's formula for the mean and variance of two pooled samples."""
        share = batch.size / (self._count + batch.size)
        shift = float(batch.mean()) - self._mean
        within = (1 - share) * self._variance + share * float(batch.var())
        self._variance = within + share * (1 - share) * shift**2
        self._mean += share * shift
        self._count += batch.size

    def export_state(self) -> State:
        moments = [self._mean, self._variance, self._count]
        return {"moments": moments, "returns": self._returns.copy()}

    def restore_state(self, state: State, *, mid_episode: bool) -> None:
        self._mean, self._variance, self._count = state["moments"]
        if mid_episode:
            self._returns = state["returns"].copy()
