"""What an actor remembers within an episode, in training and in evaluation alike."""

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
        self._is_stacked = frame_stack > 1

    def stacked_with(self, obs: Array) -> Array:
        """The stack as it would be after `obs`, if no episode had ended."""
        if not self._is_stacked:
            return obs
        return np.concatenate([self.obs[..., obs.shape[-1] :], obs], axis=-1)

    def observe(self, obs: Array, dones: Array) -> None:
        """Take in a step. Where an episode ended, `obs` is the first of the next one."""
        self.obs, self.masks = self.stacked_with(obs), dones
        if self._is_stacked:
            self.obs[dones, ..., : -obs.shape[-1]] = 0

    def export_state(self) -> State:
        stack = self.obs.copy() if self._is_stacked else None
        return {"stack": stack, "masks": self.masks.copy(), "states": self.states}

    def restore_state(self, state: State, obs: Array) -> None:
        self.obs = state["stack"].copy() if self._is_stacked else obs
        self.masks, self.states = state["masks"].copy(), state["states"]


def forget(states: Array | None, masks: Array) -> Array | None:
    """Zero the LSTM states of the environments whose episode has just begun."""
    return None if states is None else states * (1 - np.asarray(masks, np.float32))[:, None]
