"""Plays the games for `nsteps` and turns what happened into a batch to learn from."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from train_procgen.arrays import Array, State
from train_procgen.config.training import PPOConfig
from train_procgen.envs.episodes import EpisodeCounter, EpisodeInfo
from train_procgen.envs.games import Games
from train_procgen.envs.rewards import RewardScaler
from train_procgen.parallel.stopping import never
from train_procgen.ppo2.advantages import generalised_advantages
from train_procgen.ppo2.stopwatch import Stopwatch

# Both take frames and masks.
Act = Callable[[Array, Array], tuple[Array, Array, Array]]  # actions, values, neglogps
Value = Callable[[Array, Array], Array]


class Rollout(NamedTuple):
    """The arrays are flattened game by game: all of game 0's steps come first."""

    frames: Array
    returns: Array
    masks: Array  # whether an episode ended on the step before
    actions: Array
    values: Array
    neglogps: Array
    episodes: list[EpisodeInfo]


class Collector:
    """Episodes run on from one rollout into the next."""

    def __init__(self, games: Games, config: PPOConfig, stopwatch: Stopwatch | None = None) -> None:
        self.count = len(games.frames)
        self.episodes = EpisodeCounter(self.count)
        self._games, self._config = games, config
        self._stopwatch = stopwatch or Stopwatch()
        self._scaler = RewardScaler(self.count, config.reward_gamma)
        self._ended = np.zeros(self.count, bool)

    def collect(self, act: Act, value: Value, poll: Callable[[], None] = never) -> Rollout:
        games, steps, timing = self._games, self._config.nsteps, self._stopwatch.timing
        # Game-major from the start, so that flattening does not copy the frames.
        frames = np.empty((self.count, steps, *games.frames.shape[1:]), np.uint8)
        actions = np.empty((steps, self.count), np.int64)
        rewards, neglogps = np.empty((2, steps, self.count), np.float32)
        values = np.empty((steps + 1, self.count), np.float32)
        masks = np.empty((steps + 1, self.count), bool)
        masks[0], episodes = self._ended, []
        for t in range(steps):
            poll()
            with timing("acting"):
                actions[t], values[t], neglogps[t] = act(games.frames, masks[t])
            with timing("games"):
                frames[:, t] = games.frames
                raw, self._ended = games.step(actions[t])
                episodes += self.episodes.count(raw, self._ended)
                rewards[t], masks[t + 1] = self._scaler.scale(raw, self._ended), self._ended
        with timing("acting"):
            values[-1] = value(games.frames, masks[-1])
        gamma, lam = self._config.gamma, self._config.lam
        returns = generalised_advantages(rewards, values, masks[1:], gamma, lam) + values[:-1]
        return Rollout(
            frames=frames.reshape(-1, *frames.shape[2:]),
            returns=returns.T.ravel(),
            masks=masks[:-1].T.ravel(),
            actions=actions.T.ravel(),
            values=values[:-1].T.ravel(),
            neglogps=neglogps.T.ravel(),
            episodes=episodes,
        )

    def export_state(self) -> State:
        return {
            "games": self._games.export_state(),
            "ended": self._ended.copy(),
            "scaler": self._scaler.export_state(),
            "episodes": self.episodes.export_state(),
        }

    def restore_state(self, state: State) -> None:
        """If `state["games"]` is None, the statistics carry over and the episodes start anew."""
        mid_episode = state["games"] is not None
        self._scaler.restore_state(state["scaler"], mid_episode=mid_episode)
        self.episodes.restore_state(state["episodes"], mid_episode=mid_episode)
        if mid_episode:
            self._games.restore_state(state["games"])
            self._ended = state["ended"].copy()
