"""Procgen as a `VecEnv`: made from checked settings, or adapted from a user's environment."""

from contextlib import closing
from dataclasses import replace
from functools import cached_property, lru_cache
from typing import Any

import numpy as np

from train_procgen.arrays import Array
from train_procgen.envs.procgen_builds import (
    MODE_NUMBERS,
    PortedGames,
    open_games,
    with_gym3_interface,
)
from train_procgen.envs.vec_env import VecEnv, checked_level
from train_procgen.errors import UsageError
from train_procgen.settings.environment import EnvConfig
from train_procgen.settings.games import GAMES
from train_procgen.settings.network import Spaces

_MODES_BY_NUMBER = {number: mode for mode, number in MODE_NUMBERS.items()}
# Procgen's threads take each game from one queue under one lock, so more would mostly wait.
_GAMES_PER_THREAD, _MOST_THREADS = 8, 8


class Gym3Env(VecEnv):
    """An environment with gym3's `act` and `observe`, such as ProcgenGym3Env."""

    def __init__(self, env: Any, *, can_save: bool = False) -> None:
        self.env, self._can_save = env, can_save
        self.obs = _frames(env.observe()[1])
        # gym3 calls libenv_close when an environment is garbage-collected, and cffi takes a lock to
        # look a function up. A collection during another lookup would deadlock, so look it up now.
        getattr(getattr(env, "_c_lib", None), "libenv_close", None)

    @cached_property
    def spaces(self) -> Spaces:  # type: ignore[override]
        if isinstance(self.env, PortedGames):
            return Spaces()
        return describe_spaces(self.env.ob_space, self.env.ac_space)

    def step(self, actions: Array) -> tuple[Array, Array]:
        self.env.act(actions)
        rewards, obs, dones = self.env.observe()
        self.obs = _frames(obs)
        return rewards, dones.astype(bool)

    @cached_property
    def _settings(self) -> dict[str, Any]:
        return settings_of(self.env)

    def level_seeds(self) -> Array:
        if not self._settings:
            return super().level_seeds()
        return np.array([info["level_seed"] for info in self.env.get_info()])

    def set_level(self, index: int, seed: int) -> None:
        """Procgen loses the environment's last reward. Several games take turns by `index`."""
        if not (self._settings and hasattr(self.env, "call_c_func")):
            super().set_level(index, seed)
        config = EnvConfig(**self._settings)
        if config.use_generated_assets:
            raise UsageError("set_level copies a game, and Procgen cannot with generated assets")
        level = config.on_levels(checked_level(seed, config.levels), 1)
        game = config.games[index % len(config.games)]
        state, frame = first_state(replace(level, env_name=game))
        self.env.call_c_func("set_state", index, state, len(state))
        self.obs[index] = frame

    @property
    def has_time_limit(self) -> bool:
        return not self._settings.get("use_sequential_levels")  # the limit is then per level

    def won(self) -> bool | None:
        if not self.has_time_limit:  # an episode of sequential levels always ends in a loss
            return None
        return bool(self.env.get_info()[0]["prev_level_complete"])

    def render(self) -> Array:
        return np.asarray(self.env.get_info()[0]["rgb"])

    def export_state(self) -> list[Array] | None:
        if not self._can_save:
            return None
        return [np.frombuffer(state, np.uint8) for state in self.env.get_state()]

    def restore_state(self, state: list[Array]) -> bool:
        self.env.set_state([each.tobytes() for each in state])
        self.obs = _frames(self.env.observe()[1])  # this reward was counted before the save
        return True

    def close(self) -> None:
        self.env.close()


class BaselinesEnv(VecEnv):
    """An environment with baselines' `reset` and `step`, such as a wrapper around ProcgenEnv."""

    def __init__(self, env: Any) -> None:
        self.env, self.obs = env, _frames(env.reset())

    @cached_property
    def spaces(self) -> Spaces:  # type: ignore[override]
        return describe_spaces(self.obs[0], self.env.action_space)

    def step(self, actions: Array) -> tuple[Array, Array]:
        obs, rewards, dones, _ = self.env.step(actions)
        self.obs = _frames(obs)
        return np.asarray(rewards), np.asarray(dones, bool)


def make_procgen(
    config: EnvConfig, num_envs: int, seed: int, *, threads: int = 1, render: bool = False
) -> Gym3Env:
    """Make Procgen games. `render` also draws 512 x 512 frames, which is ten times slower."""
    threads = min(threads, num_envs // _GAMES_PER_THREAD, _MOST_THREADS)
    env = open_games(config, num_envs, seed, threads if threads > 1 else 0, render)
    return Gym3Env(env, can_save=not config.use_generated_assets)


@lru_cache(maxsize=4096)  # at most 250 MB, and enough for 200 levels of every game
def first_state(level: EnvConfig) -> tuple[bytes, Array]:
    """The state and the frame with which one game starts on its one level."""
    with closing(make_procgen(level, 1, 0)) as source:
        source.obs.flags.writeable = False
        return source.env.get_state()[0], source.obs[0]


def settings_of(env: Any) -> dict[str, Any]:
    """Return the options that a Procgen environment was made with, or {} for any other."""
    while not hasattr(env, "options") and hasattr(env, "env"):
        env = env.env
    options = getattr(with_gym3_interface(env), "options", {})
    if str(options.get("env_name")).split(",")[0] not in GAMES:
        return {}
    mode = _MODES_BY_NUMBER[options["distribution_mode"]]
    return EnvConfig.pick(options | {"distribution_mode": mode}).as_dict()


def describe_spaces(ob_space: Any, ac_space: Any) -> Spaces:
    """Describe the spaces of gym or gym3, with or without Procgen's `rgb` key."""
    if hasattr(ob_space, "keys") and "rgb" in list(ob_space.keys()):
        ob_space = ob_space["rgb"]
    if getattr(ob_space, "shape", None) is None:
        raise UsageError(
            f"ob_space must have a shape, or the key rgb, and {ob_space!r} has neither"
        )
    discrete = getattr(ac_space, "eltype", ac_space)
    if not hasattr(discrete, "n"):
        raise UsageError(f"the action space must be discrete, or Gymnasium's, not {ac_space}")
    return Spaces(tuple(int(side) for side in ob_space.shape), actions=int(discrete.n))


def _frames(obs: Any) -> Array:
    frames = np.asarray(obs["rgb"] if isinstance(obs, dict) else obs)
    if frames.dtype != np.uint8:
        raise UsageError(f"env must give uint8 frames, not {frames.dtype}")
    return frames
