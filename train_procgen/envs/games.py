"""One small interface to a batch of games, and the adapters that put users' objects behind it."""

from collections.abc import Mapping
from typing import Any, Protocol

import numpy as np

from train_procgen.arrays import Array
from train_procgen.config.network import Spaces
from train_procgen.errors import UsageError


class Games(Protocol):
    """Games that restart by themselves: after an episode's end, `frames` shows the next one."""

    @property
    def frames(self) -> Array: ...

    @property
    def cut_short(self) -> Mapping[int, Array]:
        """The final frame of each game that the last step ended by a time limit alone.

        Procgen's time-outs are ordinary ends, as in the original.
        """

    def step(self, actions: Array) -> tuple[Array, Array]:
        """Return each game's reward, and whether its episode ended."""

    def export_state(self) -> Any:
        """Every game in mid-episode, or None if these games cannot be saved."""

    def restore_state(self, state: Any) -> None: ...


class OwnGames(Games, Protocol):
    """Games that were made from settings. `won` and `picture` are about the first of them."""

    @property
    def spaces(self) -> Spaces: ...

    def won(self) -> bool | None:
        """Whether the episode that has just ended was won, if the game says."""

    def picture(self) -> Array: ...

    def close(self) -> None: ...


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
        return describe(*spaces_of(self.env))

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


def spaces_of(env: Any) -> tuple[Any, Any]:
    """One game's observation and action spaces."""
    if hasattr(env, "ob_space"):
        return env.ob_space, env.ac_space
    if _is_gymnasium_vector(env):
        return env.single_observation_space, env.single_action_space
    return env.observation_space, env.action_space


def describe(ob_space: Any, ac_space: Any) -> Spaces:
    """From the spaces of Gymnasium, gym or gym3, with or without Procgen's `rgb` key."""
    if hasattr(ob_space, "keys") and "rgb" in ob_space.keys():  # noqa: SIM118
        ob_space = ob_space["rgb"]
    if _comes_from_gymnasium(ob_space) and _comes_from_gymnasium(ac_space):
        from train_procgen.envs import gymnasium

        return gymnasium.describe(ob_space, ac_space)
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
