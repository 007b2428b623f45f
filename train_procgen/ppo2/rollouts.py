"""Plays the games for `nsteps` and turns what happened into a batch to learn from."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from train_procgen.arrays import Array, State
from train_procgen.config.algorithm import PPOConfig
from train_procgen.envs.episodes import EpisodeCounter, EpisodeInfo
from train_procgen.envs.games import Games
from train_procgen.envs.rewards import RewardScaler
from train_procgen.envs.stacking import first_stack, next_stack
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

    def __init__(
        self,
        games: Games,
        config: PPOConfig,
        stopwatch: Stopwatch | None = None,
        frame_stack: int = 1,
    ) -> None:
        self.count = len(games.frames)
        self.episodes = EpisodeCounter(self.count)
        self.games, self._config = games, config
        self._stopwatch = stopwatch or Stopwatch()
        self._scaler = RewardScaler(self.count, config.reward_gamma)
        self._ended = np.zeros(self.count, bool)
        self._depth, self._stack = frame_stack, first_stack(games.frames, frame_stack)

    def collect(
        self,
        act: Act,
        value: Value,
        poll: Callable[[], None] = never,
        prepare: Callable[[Array], Array] = np.asarray,
    ) -> Rollout:
        """`prepare` makes the frames that are acted on and kept. `value` gets them unprepared."""
        steps, timing = self._config.nsteps, self._stopwatch.timing
        # Game-major from the start, so that flattening does not copy the frames.
        frames = np.empty((self.count, steps, *self._stack.shape[1:]), self._stack.dtype)
        rewards, neglogps = np.empty((2, steps, self.count), np.float32)
        values = np.empty((steps + 1, self.count), np.float32)
        masks = np.empty((steps + 1, self.count), bool)
        masks[0], actions, episodes = self._ended, [], []
        for t in range(steps):
            poll()
            with timing("acting"):
                frames[:, t] = shown = prepare(self._stack)
                chosen, values[t], neglogps[t] = act(shown, masks[t])
                actions.append(np.array(chosen, np.int64 if np.ndim(chosen) == 1 else np.float32))
            with timing("games"):
                raw, self._ended = self.games.step(actions[t])
                episodes += self.episodes.count(raw, self._ended)
                rewards[t], masks[t + 1] = self._scaler.scale(raw, self._ended), self._ended
            with timing("acting"):
                rewards[t] += self._config.gamma * self._values_at_time_limits(value)
                self._stack = next_stack(self._stack, self.games.frames, self._ended)
        with timing("acting"):
            values[-1] = value(self._stack, masks[-1])
        gamma, lam = self._config.gamma, self._config.lam
        returns = generalised_advantages(rewards, values, masks[1:], gamma, lam) + values[:-1]
        return Rollout(
            frames=frames.reshape(-1, *frames.shape[2:]),
            returns=returns.T.ravel(),
            masks=masks[:-1].T.ravel(),
            actions=np.concatenate(np.swapaxes(actions, 0, 1)),
            values=values[:-1].T.ravel(),
            neglogps=neglogps.T.ravel(),
            episodes=episodes,
        )

    def _values_at_time_limits(self, value: Value) -> Any:
        """What the episodes that the last step cut short were still worth; 0 for the others."""
        if not (finals := self.games.cut_short):
            return 0
        frames, cut = self.games.frames.copy(), np.isin(np.arange(self.count), list(finals))
        frames[list(finals)] = list(finals.values())
        return cut * value(next_stack(self._stack, frames), np.zeros(self.count, bool))

    def export_state(self) -> State:
        return {
            "games": self.games.export_state(),
            "ended": self._ended.copy(),
            "stack": self._stack.copy() if self._depth > 1 else None,
            "scaler": self._scaler.export_state(),
            "episodes": self.episodes.export_state(),
        }

    def restore_state(self, state: State) -> None:
        """If `state["games"]` is None, the statistics carry over and the episodes start anew."""
        mid_episode = state["games"] is not None
        self._scaler.restore_state(state["scaler"], mid_episode=mid_episode)
        self.episodes.restore_state(state["episodes"], mid_episode=mid_episode)
        if mid_episode:
            self.games.restore_state(state["games"])
            self._ended = state["ended"].copy()
        self._stack = first_stack(self.games.frames, self._depth)
        if mid_episode and self._depth > 1:
            self._stack = state["stack"].copy()
