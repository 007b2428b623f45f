"""Plays a fixed list of episodes to their ends.

Taking the first N episodes that finish in a batch of games would favour short ones. Here each
game owes exactly one episode, and none is cut off.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any, Protocol

from train_procgen.arrays import Array
from train_procgen.config.seeds import random_stream
from train_procgen.envs.games import OwnGames
from train_procgen.envs.making import open_games
from train_procgen.evaluation.levels import Task
from train_procgen.parallel.ranks import Ranks
from train_procgen.parallel.stopping import never


@dataclass
class Episode:
    game: str
    level: int
    total: float = 0.0  # the raw return
    length: int = 0
    won: bool | None = False  # None if the game does not say


class Play:
    """An episode in progress, with random streams that no other episode shares."""

    def __init__(self, task: Task, games: OwnGames) -> None:
        self.episode = Episode(task.game, task.level)
        self.games = games
        self.over = False
        self.action_rng = random_stream(task.seed, "actions")
        self.mask_rng = random_stream(task.seed, "masks")
        self.stack: Any = None  # the actor's memory: the last frames, and the LSTM's states
        self.states: Any = None

    def step(self, action: Array) -> None:
        reward, ended = self.games.step(action)
        self.episode.total += float(reward[0])
        self.episode.length += 1
        if ended[0]:
            self.over = True
            self.episode.won = self.games.won()


class Actor(Protocol):
    batch: int  # how many episodes it likes to play at once

    def __call__(self, plays: Sequence[Play]) -> Array:
        """Each play's next action."""


def open_game(task: Task, *, render: bool = False) -> OwnGames:
    return open_games(task.single_level(), 1, seed=0, render=render)


def play_episodes(
    tasks: Sequence[Task],
    actor: Actor,
    *,
    poll: Callable[[], None] = never,
    on_progress: Callable[[int], None] = lambda _: None,
    opener: Callable[[Task], OwnGames] = open_game,
) -> list[Episode]:
    """The episodes, in the order of `tasks`."""
    waiting = (Play(task, opener(task)) for task in tasks)
    episodes: list[Episode] = []
    plays: list[Play] = []
    while True:
        for play in islice(waiting, actor.batch - len(plays)):
            poll()
            plays.append(play)
            episodes.append(play.episode)
        if not plays:
            return episodes
        poll()
        for play, action in zip(plays, actor(plays)[:, None], strict=True):
            play.step(action)
            if play.over:
                play.games.close()
        plays = [play for play in plays if not play.over]
        on_progress(len(episodes) - len(plays))


def play_shared(
    ranks: Ranks,
    tasks: Sequence[Task],
    actor: Actor,
    *,
    poll: Callable[[], None] = never,
    on_progress: Callable[[int], None] = lambda _: None,
) -> list[Episode]:
    """Collective: the ranks take the episodes in turn. The root gets them all, in order."""
    with ranks.together():
        own = play_episodes(
            tasks[ranks.rank :: ranks.size],
            actor,
            poll=poll,
            on_progress=lambda done: on_progress(min(done * ranks.size, len(tasks))),
        )
    shares = ranks.gather(own)
    return [shares[i % ranks.size][i // ranks.size] for i in range(len(tasks))] if shares else []
