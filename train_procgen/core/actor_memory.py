"""What an actor remembers within an episode, in training and in evaluation alike."""

from collections.abc import Callable
from typing import Any

import numpy as np

from train_procgen.arrays import Array, State


class ActorMemory:
    """The frame stack and the LSTM state of each of a batch of environments.

    `obs` holds the last `frame_stack` observations on its last axis, newest last, with zeros from
    before the episode's start. `masks` is true where an episode has just begun. `states` is what
    the network last returned: `forget` zeroes it there, just before its next use.
    """

    def __init__(self, obs: Array, frame_stack: int, states: Any) -> None:
        older = [np.zeros_like(obs)] * (frame_stack - 1)
        self.obs = np.concatenate([*older, obs], axis=-1) if older else obs
        self.masks, self.states = np.zeros(len(obs), bool), states
        self.newest, self._is_stacked = obs, frame_stack > 1

    def stacked_with(self, obs: Array) -> Array:
        """The stack as it would be after `obs`, if no episode had ended."""
        if not self._is_stacked:
            return obs
        return np.concatenate([self.obs[..., obs.shape[-1] :], obs], axis=-1)

    def observe(self, obs: Array, dones: Array) -> None:
        """Take in a step. Where an episode ended, `obs` is the first of the next one."""
        self.obs, self.newest, self.masks = self.stacked_with(obs), obs, dones
        if self._is_stacked:
            self.obs[dones, ..., : -obs.shape[-1]] = 0

    def export_state(self, *, with_obs: bool) -> State:
        """Without `with_obs` or a stack, the environment will have to show `obs` again."""
        stack = self.obs.copy() if self._is_stacked or with_obs else None
        return {"stack": stack, "masks": self.masks.copy(), "states": self.states}

    def restore_state(self, state: State, read_obs: Callable[[], Array]) -> None:
        self.obs = read_obs() if state["stack"] is None else state["stack"].copy()
        self.masks, self.states = state["masks"].copy(), state["states"]


def forget(states: Array | None, masks: Array) -> Array | None:
    """Zero the LSTM states of the environments whose episode has just begun."""
    return None if states is None else states * (1 - np.asarray(masks, np.float32))[:, None]
