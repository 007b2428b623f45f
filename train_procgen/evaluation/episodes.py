"""One episode of an evaluation: its score, and its state while it is being played."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np

from train_procgen.arrays import Array, Batch
from train_procgen.core.acting_rule import ActingRule
from train_procgen.core.actor_memory import ActorMemory
from train_procgen.envs.factory import make_env
from train_procgen.envs.vec_env import ONLY_IN_TRAINING, EnvWrapper, VecEnv, checked_step, wrapped
from train_procgen.errors import UsageError
from train_procgen.evaluation.levels import Task
from train_procgen.methods.base import Addon
from train_procgen.methods.parts import wrappers_of
from train_procgen.runtime.seeds import random_stream
from train_procgen.settings.evaluation import STEP_CAP


@dataclass(slots=True)
class Episode:
    game: str
    level: int
    total: float = 0.0  # the return, not scaled
    length: int = 0
    won: bool | None = False  # None if the game does not say
    capped: bool = False  # whether it was cut off before its end
    timed_out: bool = False  # whether the environment said that its time limit ended it
    repeats_layout: bool | None = None  # whether a training level has its layout, if that is known
    trajectory: Any = None  # if it was recorded: its arrays, or the name of their file


class Scorekeeper(EnvWrapper):
    """Keeps one episode's score from inside any wrappers, so that it is the game's own.

    The episode is cut off after `max_steps`, or by default only if the game has no time limit.
    If there is a list of `steps`, it gets the observation, level, action and reward of each.
    """

    def __init__(
        self,
        game: VecEnv,
        episode: Episode,
        max_steps: int | None,
        transposes: bool,
        steps: list[Batch] | None,
    ):
        self.env, self._episode, self._transposes = game, episode, transposes
        self._max_steps = max_steps or (None if game.has_time_limit else STEP_CAP)
        self.done, self._steps = False, steps

    def observation(self, obs: Array) -> Array:
        return np.moveaxis(obs, 1, -1) if self._transposes else obs

    def step(self, actions: Array) -> tuple[Array, Array]:
        if self._steps is not None and not self.done:
            seen = {"obs": self.obs.copy(), "level_seeds": self.env.level_seeds()}
            self._steps.append(seen | {"actions": np.array(actions)})
        rewards, dones = self.env.step(actions)
        if not self.done:  # a wrapper that repeats actions may step past the end
            if self._steps:
                self._steps[-1]["rewards"] = np.array(rewards, np.float32)
            episode = self._episode
            episode.total, episode.length = episode.total + float(rewards[0]), episode.length + 1
            if dones[0] or episode.length == self._max_steps:
                won, self.done, episode.capped = self.env.won(), True, not dones[0]
                episode.won = won if dones[0] or won is None else False
                episode.timed_out = bool(self.env.truncated[0])
        return rewards, dones

    def set_level(self, index: int, seed: int) -> None:
        raise UsageError(ONLY_IN_TRAINING)


class RunningEpisode:
    """An episode in progress, with random streams that no other episode shares.

    `env` is `game` inside the wrappers of `addons`. `make_memory` gets its first observation.
    """

    def __init__(
        self,
        task: Task,
        game: VecEnv,
        make_memory: Callable[[Array], ActorMemory],
        *,
        addons: Sequence[Addon] = (),
        max_steps: int | None = None,
        transposes: bool = False,
        records: bool = False,
    ) -> None:
        self.task, self.game, self.episode = task, game, Episode(task.game, task.level)
        self.steps: list[Batch] = []  # the game's own, if it `records` them
        steps = self.steps if records else None
        self._score = Scorekeeper(game, self.episode, max_steps, transposes, steps)
        stream = partial(random_stream, task.seed)
        self.env = wrapped(self._score, wrappers_of(addons, stream, evaluating=True))
        self.memory, self.rule = make_memory(self.env.obs), ActingRule(self.env)
        self.action_rng, self.mask_rng = stream("actions"), stream("masks")

    @cached_property
    def epsilon_rng(self) -> np.random.Generator:
        return random_stream(self.task.seed, "epsilon")

    @property
    def done(self) -> bool:
        return self._score.done

    def step(self, action: Array) -> None:
        is_bare = self.env is self._score
        _, dones = self.env.step(action) if is_bare else checked_step(self.env, action)
        self.memory.observe(self.env.obs, dones)


def make_episode_env(task: Task, *, render: bool = False) -> VecEnv:
    return make_env(task.single_level(), 1, seed=0, render=render)
