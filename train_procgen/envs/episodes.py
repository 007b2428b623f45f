"""Counts raw returns and lengths of episodes, as baselines' VecMonitor does."""

import time
from collections import deque
from typing import TypedDict

import numpy as np

from train_procgen.arrays import Array, State


class EpisodeInfo(TypedDict):
    r: float  # raw return
    l: int  # noqa: E741  length
    t: float  # seconds since the counter was made


class EpisodeCounter:
    def __init__(self, games: int) -> None:
        self._returns = np.zeros(games, np.float32)
        self._lengths = np.zeros(games, np.int64)
        self._recent: deque[tuple[float, int]] = deque(maxlen=100)
        self._start = time.monotonic()

    def count(self, rewards: Array, ended: Array) -> list[EpisodeInfo]:
        """Add one step, and return the episodes that it ended."""
        self._returns += rewards
        self._lengths += 1
        now = round(time.monotonic() - self._start, 6)
        finished = [
            EpisodeInfo(r=float(self._returns[game]), l=int(self._lengths[game]), t=now)
            for game in np.flatnonzero(ended)
        ]
        self._recent.extend((episode["r"], episode["l"]) for episode in finished)
        self._returns[ended] = 0
        self._lengths[ended] = 0
        return finished

    def recent_means(self) -> dict[str, float]:
        """The log's columns: means over the last 100 episodes, and nan before the first."""
        mean_return, mean_length = np.mean(self._recent or [(np.nan, np.nan)], axis=0)
        return {"eprewmean": float(mean_return), "eplenmean": float(mean_length)}

    def export_state(self) -> State:
        return {
            "returns": self._returns.copy(),
            "lengths": self._lengths.copy(),
            "recent": list(self._recent),
        }

    def restore_state(self, state: State, *, mid_episode: bool) -> None:
        self._recent.extend((total, length) for total, length in state["recent"])
        if mid_episode:
            self._returns, self._lengths = state["returns"].copy(), state["lengths"].copy()
