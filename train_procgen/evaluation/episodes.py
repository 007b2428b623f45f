"""Plays a fixed list of episodes to their ends.

Taking the first N episodes that finish in a batch of environments would favour short ones. Here
each episode has an environment of its own, and is played to its end.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Protocol

from train_procgen.arrays import Array
from train_procgen.config.evaluation import STEP_CAP
from train_procgen.core.memory import ActorMemory
from train_procgen.envs.factory import make_env
from train_procgen.envs.vec_env import VecEnv
from train_procgen.evaluation.levels import Task
from train_procgen.parallel.ranks import Ranks
from train_procgen.parallel.stopping import Poll, never
from train_procgen.seeds import random_stream


@dataclass(slots=True)
class Episode:
    game: str
    level: int
    total: float = 0.0  # the return, not scaled
    length: int = 0
    won: bool | None = False  # None if the game does not say
    capped: bool = False  # whether it was cut off before its end


class RunningEpisode:
    """An episode in progress, with random streams that no other episode shares.

    It is cut off after `max_steps`, or by default only if the environment has no time limit.
    """

    def __init__(
        self, task: Task, game: VecEnv, env: VecEnv, memory: ActorMemory, max_steps: int | None
    ) -> None:
        """`env` is `game` inside its wrappers."""
        self.episode, self.done = Episode(task.game, task.level), False
        self.game, self.env, self.memory = game, env, memory
        self.action_rng = random_stream(task.seed, "actions")
        self.mask_rng = random_stream(task.seed, "masks")
        self._max_steps = max_steps or (None if game.has_time_limit else STEP_CAP)

    def step(self, action: Array) -> None:
        rewards, dones = self.env.step(action)
        self.memory.observe(self.env.obs, dones)
        self.episode.total += float(rewards[0])
        self.episode.length += 1
        if dones[0] or self.episode.length == self._max_steps:
            won = self.game.won()
            self.done, self.episode.capped = True, not dones[0]
            self.episode.won = won if dones[0] or won is None else False


class EpisodeActor(Protocol):
    batch_size: int  # how many episodes it plays at once

    def start(self, task: Task) -> RunningEpisode: ...

    def act(self, running: Sequence[RunningEpisode]) -> Array:
        """Return each episode's next action."""


def make_episode_env(task: Task, *, render: bool = False) -> VecEnv:
    return make_env(task.single_level(), 1, seed=0, render=render)


def play_episodes(
    tasks: Sequence[Task],
    actor: EpisodeActor,
    poll: Poll = never,
    on_progress: Callable[[int], None] = lambda _: None,
) -> list[Episode]:
    """Return the episodes in the order of `tasks`. `on_progress` is told how many have ended."""
    waiting = map(actor.start, tasks)
    episodes: list[Episode] = []
    running: list[RunningEpisode] = []
    while True:
        for started in islice(waiting, actor.batch_size - len(running)):
            poll()
            running.append(started)
            episodes.append(started.episode)
        if not running:
            return episodes
        poll()
        for each, action in zip(running, actor.act(running)[:, None], strict=True):
            each.step(action)
            if each.done:
                each.game.close()
        running = [each for each in running if not each.done]
        on_progress(len(episodes) - len(running))


def play_on_ranks(
    ranks: Ranks,
    tasks: Sequence[Task],
    actor: EpisodeActor,
    poll: Poll = never,
    on_progress: Callable[[int], None] = lambda _: None,
) -> list[Episode]:
    """Divide the episodes among the ranks. Rank 0 gets them all, in order, and the others none."""
    with ranks.together():
        own = play_episodes(
            tasks[ranks.rank :: ranks.size],
            actor,
            poll,
            lambda done: on_progress(min(done * ranks.size, len(tasks))),
        )
    shares = ranks.gather(own)
    return [shares[i % ranks.size][i // ranks.size] for i in range(len(tasks))] if shares else []
