"""Puts Procgen's two interfaces, and users' objects, behind `Games`."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from train_procgen.arrays import Array
from train_procgen.config.network import Spaces
from train_procgen.envs.games import Games
from train_procgen.errors import UsageError


class Gym3Games:
    def __init__(self, env: Any, *, can_save: bool = False) -> None:
        self.env = env
        self._can_save = can_save
        self.cut_short: Mapping[int, Array] = {}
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

    @property
    def spaces(self) -> Spaces:
        return describe(self.env.ob_space, self.env.ac_space)

    def won(self) -> bool:
        return bool(self.env.get_info()[0]["prev_level_complete"])

    def picture(self) -> Array:
        return np.asarray(self.env.get_info()[0]["rgb"])

    def close(self) -> None:
        self.env.close()


class VecEnvGames:
    """An object with baselines' `reset` and `step`, such as a wrapper around ProcgenEnv."""

    def __init__(self, env: Any) -> None:
        self.env = env
        self.cut_short: Mapping[int, Array] = {}
        self.frames = _frames(env.reset())

    def step(self, actions: Array) -> tuple[Array, Array]:
        observation, rewards, ended, _ = self.env.step(actions)
        self.frames = _frames(observation)
        return np.asarray(rewards), np.asarray(ended, bool)

    @property
    def spaces(self) -> Spaces:
        return describe(self.frames[0], self.env.action_space)

    def export_state(self) -> None:
        return None

    def restore_state(self, state: list[Array]) -> None:
        raise TypeError("a VecEnv cannot be restored")


def adapt(env: Any, seed: int | None = None) -> Games:
    """Put a user's environment behind `Games`. `seed` is for Gymnasium's resets."""
    if type(env).__name__ == "ToBaselinesVecEnv":  # a bare ProcgenEnv, whose reset does nothing
        env = env.env
    if hasattr(env, "observe") and hasattr(env, "act"):
        return Gym3Games(env)
    if _is_gymnasium_vector(env):
        from train_procgen.envs.gymnasium import GymnasiumGames

        return GymnasiumGames(env, seed)
    if hasattr(env, "num_envs") and hasattr(env, "step"):
        return VecEnvGames(env)
    raise UsageError(
        "env must be a ProcgenEnv, a ProcgenGym3Env or a Gymnasium vector environment, not "
        f"{type(env).__name__}"
    )


def count_of(env: Any) -> int:
    """How many games `env` has."""
    return int(env.num_envs) if hasattr(env, "num_envs") else len(adapt(env).frames)


def describe(ob_space: Any, ac_space: Any) -> Spaces:
    """From the spaces of Gymnasium, gym or gym3, with or without Procgen's `rgb` key."""
    if _comes_from_gymnasium(ob_space) and _comes_from_gymnasium(ac_space):
        from train_procgen.envs import gymnasium

        return gymnasium.describe(ob_space, ac_space)
    if hasattr(ob_space, "keys"):
        ob_space = ob_space["rgb"]
    discrete = getattr(ac_space, "eltype", ac_space)
    if not hasattr(discrete, "n"):
        raise UsageError(f"the action space must be discrete, or Gymnasium's, not {ac_space}")
    return Spaces(tuple(int(side) for side in ob_space.shape), actions=int(discrete.n))


def _is_gymnasium_vector(env: Any) -> bool:
    return _comes_from_gymnasium(env) and hasattr(env, "single_action_space")


def _comes_from_gymnasium(thing: Any) -> bool:
    """Known without importing Gymnasium, which Procgen's users need not wait for."""
    return any(kind.__module__.startswith("gymnasium.") for kind in type(thing).__mro__)


def _frames(observation: Any) -> Array:
    frames = np.asarray(observation["rgb"] if isinstance(observation, dict) else observation)
    if frames.dtype != np.uint8:
        raise UsageError(f"env must give uint8 frames, not {frames.dtype}")
    return frames
