"""Gymnasium's vector environments as a `VecEnv`. A level is the seed of a reset."""

from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv
from gymnasium.vector.utils import iterate

from train_procgen.arrays import Array, State
from train_procgen.envs.procgen_builds import is_ported
from train_procgen.envs.vec_env import VecEnv, checked_level
from train_procgen.errors import UsageError
from train_procgen.settings.environment import EnvConfig
from train_procgen.settings.games import LEVEL_LIMIT
from train_procgen.settings.network import Spaces


def describe_spaces(observations: spaces.Space[Any], actions: spaces.Space[Any]) -> Spaces:
    """Boxes keep their shape. Other observations become vectors, with one-hot discrete parts."""
    observations = _picked(observations, observations)
    if not isinstance(actions, spaces.Discrete | spaces.Box):
        raise UsageError(f"the action space must be Discrete or a Box, not {actions}")
    if not observations.is_np_flattenable:
        raise UsageError(f"the observation space {observations} has no fixed size")
    shape, dtype = (spaces.flatdim(observations),), "float32"
    if isinstance(observations, spaces.Box) and observations.shape:
        shape, dtype = observations.shape, "uint8" if observations.dtype == np.uint8 else dtype
    sizes = tuple(map(int, shape))
    return Spaces(sizes, dtype, int(spaces.flatdim(actions)), isinstance(actions, spaces.Box))


def _picked(space: spaces.Space[Any], value: Any) -> Any:
    """If the space is a Dict with Procgen's key `rgb`, only that part is used."""
    return value["rgb"] if isinstance(space, spaces.Dict) and "rgb" in space.spaces else value


class GymnasiumEnv(VecEnv):
    """A vector environment whose ended episodes start anew within the same step.

    Gymnasium's default is to spend the next step on the reset and ignore its action, and such a
    step must not be trained on. So unless it resets in the same step, this class does the resets.
    """

    def __init__(self, env: Any, seed: int | None, levels: range = range(LEVEL_LIMIT)) -> None:
        self.env = env = _resettable(env)
        self.spaces = describe_spaces(env.single_observation_space, env.single_action_space)
        self._rng, self._levels = np.random.default_rng(seed), levels
        self._seeds = np.zeros(env.num_envs, np.int64)
        self._chosen = np.full(env.num_envs, -1)  # the level that `set_level` gave each, if any
        self._success: Array | None = None
        self._truncated = np.zeros(env.num_envs, bool)
        self.obs = self._final_obs = self._reset(np.ones(env.num_envs, bool))

    @property
    def truncated(self) -> Array:
        return self._truncated

    @property
    def final_obs(self) -> Array:
        return self._final_obs

    def step(self, actions: Array) -> tuple[Array, Array]:
        obs, rewards, terminated, truncated, info = self.env.step(self._for_env(actions))
        dones, self._truncated = np.asarray(terminated | truncated, bool), truncated & ~terminated
        stepped, resets_itself = self._batch(obs), _mode(self.env) == AutoresetMode.SAME_STEP
        self.obs = self._reset(dones) if dones.any() and not resets_itself else stepped
        self._final_obs = self.obs.copy() if self._truncated.any() else self.obs
        for index in np.flatnonzero(self._truncated):
            final = self._single(info["final_obs"][index]) if resets_itself else stepped[index]
            self._final_obs[index] = final
        self._success = info.get("is_success")
        return np.asarray(rewards), dones

    def level_seeds(self) -> Array:
        resets_itself = _mode(self.env) == AutoresetMode.SAME_STEP
        return super().level_seeds() if resets_itself else self._seeds.copy()

    def set_level(self, index: int, seed: int) -> None:
        if _mode(self.env) == AutoresetMode.SAME_STEP:
            super().set_level(index, seed)
        self._chosen[index] = checked_level(seed, self._levels)
        which, self.obs = np.arange(self.num_envs) == index, self.obs.copy()
        self.obs[index] = self._reset(which)[index]

    def won(self) -> bool | None:
        return None if self._success is None else bool(self._success[0])

    def render(self) -> Array:
        try:
            return np.asarray(self.env.render()[0])
        except gymnasium.error.DependencyNotInstalled as error:
            raise UsageError(f"the environment cannot be rendered: {error}") from None

    def close(self) -> None:
        self.env.close()

    def _reset(self, which: Array) -> Array:
        self._seeds[which] = self._rng.integers(self._levels.start, self._levels.stop, which.sum())
        self._seeds = np.where(self._chosen < 0, self._seeds, self._chosen)
        if which.all() and not isinstance(self.env.unwrapped, SyncVectorEnv | AsyncVectorEnv):
            return self._batch(self.env.reset(seed=int(self._seeds[0]))[0])
        options = None if which.all() else {"reset_mask": which.copy()}
        return self._batch(self.env.reset(seed=self._seeds.tolist(), options=options)[0])

    def _for_env(self, actions: Array) -> Any:
        space = self.env.single_action_space
        if not self.spaces.continuous:
            return actions + space.start
        return actions.reshape(-1, *space.shape).clip(space.low, space.high).astype(space.dtype)

    def _batch(self, observation: Any) -> Array:
        parts = iterate(self.env.observation_space, observation)
        return np.stack([self._single(part) for part in parts])

    def _single(self, observation: Any) -> Array:
        space = self.env.single_observation_space
        flat = spaces.flatten(_picked(space, space), _picked(space, observation))
        return np.asarray(flat, self.spaces.dtype).reshape(self.spaces.obs_shape)


class RegisteredEnv(GymnasiumEnv):
    """An environment made from its id. An episode is saved as its seed and actions, to replay."""

    def __init__(self, config: EnvConfig, count: int, seed: int, *, render: bool = False) -> None:
        extra = {"render_mode": "rgb_array"} if render else {}
        self._actions: list[list[Array]] = [[] for _ in range(count)]
        try:
            super().__init__(_make(config.env_name, count, **extra), seed, config.levels)
        except (gymnasium.error.Error, ImportError, TypeError, UsageError) as error:
            cause = " ".join(str(error).split())
            raise UsageError(f"--env_name {config.env_name} is not allowed: {cause}") from None
        if render and "rgb_array" not in self.env.metadata.get("render_modes", ()):
            raise UsageError(f"{config.env_name} cannot be rendered: it has no rgb_array mode")

    @property
    def has_time_limit(self) -> bool:
        return self.env.envs[0].spec.max_episode_steps is not None

    def step(self, actions: Array) -> tuple[Array, Array]:
        rewards, dones = super().step(actions)
        for history, action, done in zip(self._actions, actions, dones, strict=True):
            history.append(action)
            if done:
                history.clear()
        return rewards, dones

    def export_state(self) -> State:
        return {
            "rng": self._rng.bit_generator.state,
            "seeds": self._seeds.copy(),
            "chosen": self._chosen.copy(),
            "actions": [np.array(history) for history in self._actions],
            "frames": self.obs.copy(),
        }

    def restore_state(self, state: State) -> bool:
        self._rng.bit_generator.state, self._seeds = state["rng"], state["seeds"].copy()
        self._chosen = state.get("chosen", self._chosen).copy()
        self._actions = [list(history) for history in state["actions"]]
        self.obs = np.stack([self._replay(index) for index in range(len(self._seeds))])
        return np.array_equal(self.obs, state["frames"])

    def _replay(self, index: int) -> Array:
        env, history = self.env.envs[index], self._actions[index]
        observation, _ = env.reset(seed=int(self._seeds[index]))
        for action in self._for_env(np.array(history)) if history else ():
            observation, _, terminated, truncated, _ = env.step(action)
            if terminated or truncated:
                history.clear()
                return self._replay(index)
        return self._single(observation)


def _make(name: str, count: int, **options: Any) -> Any:
    vector = {"autoreset_mode": AutoresetMode.DISABLED}
    return gymnasium.make_vec(name, count, "sync", vector_kwargs=vector, **options)


def _mode(env: Any) -> AutoresetMode:
    if is_ported(env.unwrapped):
        return AutoresetMode.SAME_STEP
    # SyncVectorEnv writes its mode into metadata that all instances of an environment may share.
    stated = env.metadata.get("autoreset_mode", AutoresetMode.NEXT_STEP)
    return AutoresetMode(getattr(env.unwrapped, "autoreset_mode", stated))


def _resettable(env: Any) -> Any:
    """`env`, or its like, in a form whose ended episodes can be restarted one by one."""
    is_bare = env is env.unwrapped
    if _mode(env) != AutoresetMode.NEXT_STEP:
        return env
    if is_bare and isinstance(env, AsyncVectorEnv) and not env.shared_memory:
        raise UsageError(
            "without shared memory, AsyncVectorEnv spends a step on a second reset after ours, and "
            "that step must not be trained on. Make it with autoreset_mode='Disabled'"
        )
    if is_bare and isinstance(env, SyncVectorEnv | AsyncVectorEnv):
        return env
    if is_bare and (twin := _twin(env)):
        return twin
    raise UsageError(
        f"{type(env).__name__} resets on the next step, which must not be trained on. Wrap the "
        "single environments and not the vector, as in make_vec(id, n, vectorization_mode='sync', "
        "wrappers=[...]). Or make the vector with vectorization_mode='sync', "
        "vector_kwargs={'autoreset_mode': 'Disabled'}"
    )


def _twin(env: Any) -> Any:
    """The same environments as a SyncVectorEnv, or None unless they are known to be the same.

    Gymnasium's own vector forms, such as CartPole's, compute what the single environment does.
    Other packages' may add preprocessing, as Atari's does.
    """
    if not (type(env).__module__.startswith("gymnasium.") and env.spec and env.spec.entry_point):
        return None
    own = ("num_envs", "vectorization_mode")
    options = {name: value for name, value in env.spec.kwargs.items() if name not in own}
    options["max_episode_steps"] = getattr(env, "max_episode_steps", env.spec.max_episode_steps)
    twin = _make(env.spec.id, env.num_envs, **options)
    single = vars(twin.envs[0].unwrapped)
    constants = [name for name, value in single.items() if isinstance(value, int | float | str)]
    is_same = all(vars(env).get(name, single[name]) == single[name] for name in constants)
    return twin if is_same and twin.observation_space == env.observation_space else None
