"""One small interface to a batch of games, and the adapters that put users' objects behind it."""

from typing import Any, Protocol

import numpy as np

from train_procgen.arrays import Array
from train_procgen.errors import UsageError


class Games(Protocol):
    """Games that restart by themselves: after an episode's end, `frames` shows the next one."""

    frames: Array

    def step(self, actions: Array) -> tuple[Array, Array]:
        """Return each game's reward, and whether its episode ended."""

    def export_state(self) -> list[Array] | None:
        """Every game in mid-episode, or None if these games cannot be saved."""

    def restore_state(self, state: list[Array]) -> None: ...


class Gym3Games:
    def __init__(self, env: Any, *, can_save: bool = False) -> None:
        self.env = env
        self._can_save = can_save
        self.frames = _frames(env.observe()[1])

    def step(self, actions: Array) -> tuple[Array, Array]:
        self.env.act(actions)
        rewards, observation, ended = self.env.observe()
        self.frames = _frames(observation)
        return rewards, ended.astype(bool)

    def export_state(self) -> list[Array] | None:
        if not self._can_save:
            return None
        return [np.frombuffer(state, np.uint8) for state in self.env.get_state()]

    def restore_state(self, state: list[Array]) -> None:
        self.env.set_state([game.tobytes() for game in state])
        self.frames = _frames(self.env.observe()[1])  # its reward was counted before the save


class VecEnvGames:
    """An object with baselines' `reset` and `step`, such as a wrapper around ProcgenEnv."""

    def __init__(self, env: Any) -> None:
        self.env = env
        self.frames = _frames(env.reset())

    def step(self, actions: Array) -> tuple[Array, Array]:
        observation, rewards, ended, _ = self.env.step(actions)
        self.frames = _frames(observation)
        return np.asarray(rewards), np.asarray(ended, bool)

    def export_state(self) -> None:
        return None

    def restore_state(self, state: list[Array]) -> None:
        raise TypeError("a VecEnv cannot be restored")


def adapt(env: Any) -> Games:
    """Put a ProcgenEnv, a ProcgenGym3Env or anything that acts like one behind `Games`."""
    if type(env).__name__ == "ToBaselinesVecEnv":  # a bare ProcgenEnv, whose reset does nothing
        env = env.env
    if hasattr(env, "observe") and hasattr(env, "act"):
        return Gym3Games(env)
    if hasattr(env, "num_envs") and hasattr(env, "step"):
        return VecEnvGames(env)
    raise UsageError(f"env must be a ProcgenEnv or a ProcgenGym3Env, not {type(env).__name__}")


def spaces_of(env: Any) -> tuple[Any, Any]:
    if hasattr(env, "ob_space"):
        return env.ob_space, env.ac_space
    return env.observation_space, env.action_space


def frame_shape(ob_space: Any) -> tuple[int, ...]:
    """The shape of a frame, from a gym or gym3 space, with or without the `rgb` key."""
    space = ob_space["rgb"] if hasattr(ob_space, "keys") else ob_space
    return tuple(int(side) for side in space.shape)


def action_count(ac_space: Any) -> int:
    discrete = getattr(ac_space, "eltype", ac_space)
    if not hasattr(discrete, "n"):
        raise UsageError(f"the action space must be discrete, not {ac_space}")
    return int(discrete.n)


def _frames(observation: Any) -> Array:
    frames = np.asarray(observation["rgb"] if isinstance(observation, dict) else observation)
    if frames.dtype != np.uint8:
        raise UsageError(f"env must give uint8 frames, not {frames.dtype}")
    return frames
