"""The interface to a batch of environments, and wrappers around it."""

import time
from collections import deque
from collections.abc import Callable, Iterable
from typing import Any, TypedDict

import numpy as np

from train_procgen.arrays import Array, Metrics, State
from train_procgen.errors import RunError, UsageError
from train_procgen.settings.network import Spaces

ONLY_IN_TRAINING = (
    "set_level is only for training, as test workers and evaluation must play their own levels: "
    "choose levels in an add-on without wraps_evaluation"
)


class VecEnv:
    """A batch of environments. Each starts its next episode in the step that ends one."""

    obs: Array  # the current observations, as [env, ...]
    spaces: Spaces

    def step(self, actions: Array) -> tuple[Array, Array]:
        """Act, and return each environment's reward and whether its episode ended."""
        raise NotImplementedError

    @property
    def num_envs(self) -> int:
        return len(self.obs)

    @property
    def truncated(self) -> Array:
        """Where only a time limit ended the last step's episode.

        Procgen's time-outs count as ordinary ends, as in the original.
        """
        return np.zeros(self.num_envs, bool)

    @property
    def final_obs(self) -> Array:
        """Like `obs`, but with the ended episode's last observation where it was `truncated`."""
        return self.obs

    @property
    def has_time_limit(self) -> bool:
        """Whether every episode is sure to end."""
        return True

    def level_seeds(self) -> Array:
        """The seed of the level that each environment is playing."""
        raise UsageError("this environment does not report its level seeds")

    def set_level(self, index: int, seed: int) -> None:
        """Restart one environment on the level `seed`, and keep it there until the next call."""
        raise UsageError(
            "set_level needs a bare ProcgenEnv or ProcgenGym3Env, or a Gymnasium environment that "
            "does not reset itself"
        )

    def won(self) -> bool | None:
        """Whether the first environment won the episode that just ended, if the game says."""
        return None

    def render(self) -> Array:
        """An RGB picture of the first environment."""
        raise NotImplementedError

    def export_state(self) -> Any:
        """The state in mid-episode, or None if this environment cannot be saved."""
        return None

    def restore_state(self, state: Any) -> bool:
        """Return to an exported state, and say whether the episodes came out as they were."""
        raise NotImplementedError

    def close(self) -> None:
        pass


class EnvWrapper(VecEnv):
    """A `VecEnv` that passes everything on to `env`. Subclasses override what they change.

    `rng`, the dict `state` and the wrapper's other attributes are saved with the run.
    """

    def __init__(self, env: VecEnv, rng: np.random.Generator) -> None:
        self.env, self.rng = env, rng
        self.state: State = {}

    def step(self, actions: Array) -> tuple[Array, Array]:
        """Take `actions`, [env, ...], and return the rewards and the dones, each [env]."""
        return self.env.step(actions)

    def observation(self, obs: Array) -> Array:
        """Return a changed copy of `obs`, [env, ...]. It may be called twice for one step."""
        return obs

    def logits(self, logits: Array) -> Array:
        """Return the logits to draw the next actions from, given the policy's, as [env, ...].

        This is called once before each `step`, and may change its argument.
        """
        return logits

    @property
    def obs(self) -> Array:  # type: ignore[override]
        obs = np.asarray(self.observation(inner := self.env.obs))
        if obs.shape[:1] != inner.shape[:1]:
            raise UsageError(
                f"{type(self).__name__}.observation must return an array with a row for each of "
                f"the {len(inner)} environment(s), not of shape {obs.shape}"
            )
        if obs.dtype.kind == "f" and not np.isfinite(obs).all() and np.isfinite(inner).all():
            raise RunError(f"{type(self).__name__}.observation returned values that are not finite")
        return obs

    @property
    def final_obs(self) -> Array:
        return self.observation(self.env.final_obs)

    @property
    def spaces(self) -> Spaces:  # type: ignore[override]
        obs = self.obs
        return self.env.spaces._replace(obs_shape=obs.shape[1:], dtype=obs.dtype.name)

    @property
    def num_envs(self) -> int:
        return self.env.num_envs

    @property
    def truncated(self) -> Array:
        return self.env.truncated

    def level_seeds(self) -> Array:
        return self.env.level_seeds()

    def set_level(self, index: int, seed: int) -> None:
        self.env.set_level(index, seed)


def wrapped(env: VecEnv, wrappers: Iterable[Callable[[VecEnv], VecEnv]]) -> VecEnv:
    """Apply the add-ons' `wrap_env`, innermost first."""
    for wrap in wrappers:
        env = wrap(env)
    return env


def wrappers_around(env: VecEnv) -> list[EnvWrapper]:
    """The add-ons' wrappers, outermost first. They surround one that counts the game's returns."""
    wrappers = []
    while isinstance(env, EnvWrapper):
        wrappers.append(env)
        env = env.env
    return wrappers[:-1]


def wrappers_with(hook: str, env: VecEnv) -> list[EnvWrapper]:
    """Those of the add-ons' wrappers that override a method, outermost first."""
    plain = getattr(EnvWrapper, hook)
    return [each for each in wrappers_around(env) if getattr(type(each), hook) is not plain]


def blame_for_step(env: VecEnv) -> str:
    """Name the wrappers that may have made the result of a step."""
    kinds = map(type, wrappers_with("step", env))
    return " or ".join(f"{kind.__name__}.step" for kind in kinds) or "the environment"


def checked_step(env: VecEnv, actions: Array) -> tuple[Array, Array]:
    """Step an environment that may be inside users' wrappers, which may change `actions`."""
    result: Any = env.step(actions.copy())
    shapes = list(map(np.shape, result)) if isinstance(result, tuple | list) else None
    if shapes != [(len(actions),)] * 2:
        raise UsageError(
            f"{blame_for_step(env)} must return the rewards and the dones, each with shape "
            f"{(len(actions),)}, not {f'shapes {shapes}' if shapes else type(result).__name__}"
        )
    return np.asarray(result[0], np.float64), np.asarray(result[1], bool)


def checked_level(seed: int, levels: range) -> int:
    """Refuse a level that the run does not record among its training levels."""
    if not (isinstance(seed, int | np.integer) and int(seed) in levels):
        raise UsageError(
            f"set_level got the seed {seed!r}, and the run trains on levels {levels[0]} to "
            f"{levels[-1]}: choose among those, or change --start_level and --num_levels"
        )
    return int(seed)


class EpisodeInfo(TypedDict):
    r: float  # the return, not scaled
    l: int  # noqa: E741  the length
    t: float  # seconds since the monitor was made


class EpisodeMonitor(EnvWrapper):
    """Counts the returns and lengths of episodes, as baselines' VecMonitor does.

    It is the first wrapper around every environment. So with `transposes`, it also presents
    [channel, height, width] images as [height, width, channel], and it lets the other wrappers
    choose levels only if the agent `trains` on them.
    """

    def __init__(self, env: VecEnv, transposes: bool = False, *, trains: bool = False) -> None:
        self.env, self._transposes, self._trains = env, transposes, trains
        self.finished: list[EpisodeInfo] = []  # until the caller clears it
        self.recent: deque[tuple[float, ...]] = deque(maxlen=100)  # returns and lengths
        self._returns = np.zeros(env.num_envs, np.float32)
        self._lengths = np.zeros(env.num_envs, np.int64)
        self._start = time.monotonic()

    def step(self, actions: Array) -> tuple[Array, Array]:
        rewards, dones = self.env.step(actions)
        self._returns += rewards
        self._lengths += 1
        for index in np.flatnonzero(dones):
            total, length = float(self._returns[index]), int(self._lengths[index])
            now = round(time.monotonic() - self._start, 6)
            self.finished.append(EpisodeInfo(r=total, l=length, t=now))
            self.recent.append((total, length))
            self._returns[index], self._lengths[index] = 0, 0
        return rewards, dones

    def observation(self, obs: Array) -> Array:
        return np.moveaxis(obs, 1, -1) if self._transposes else obs

    def set_level(self, index: int, seed: int) -> None:
        if not self._trains:
            raise UsageError(ONLY_IN_TRAINING)
        if index not in range(self.num_envs) or self._lengths[index]:
            raise UsageError(
                f"set_level got the index {index}, which is not of an environment at the start of "
                "an episode: call it in the wrapper's constructor, or in step where dones is true"
            )
        self.env.set_level(int(index), seed)

    def recent_means(self) -> Metrics:
        """The means over the last 100 episodes, which are nan until the first has ended."""
        mean_return, mean_length = np.mean(self.recent or [(np.nan, np.nan)], axis=0)
        return {"eprewmean": float(mean_return), "eplenmean": float(mean_length)}

    def export_state(self) -> State:
        running = {"returns": self._returns.copy(), "lengths": self._lengths.copy()}
        return running | {"recent": list(self.recent)}

    def restore_state(self, state: State) -> bool:
        """Restore the episodes in progress."""
        self._returns, self._lengths = state["returns"].copy(), state["lengths"].copy()
        return True
