"""Records the steps of evaluation episodes, in memory or as a data set of one file per episode."""

import io
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from train_procgen.arrays import Array
from train_procgen.evaluation.actors import Actor
from train_procgen.evaluation.episodes import RunningEpisode
from train_procgen.evaluation.levels import Task
from train_procgen.storage.files import naming, write_whole


@dataclass
class TrajectoryRecorder:
    """An actor that records what `actor` plays. An episode is let go as soon as it is written."""

    actor: Actor
    folder: Path | None  # None keeps the arrays in each episode
    prefix: str  # of the files' names

    def __post_init__(self) -> None:
        self.batch_size, self.threads = self.actor.batch_size, self.actor.threads
        self._steps: dict[RunningEpisode, list[tuple[Array, ...]]] = {}

    def start(self, task: Task) -> RunningEpisode:
        return self.actor.start(task)

    def step(self, running: RunningEpisode, action: Array) -> None:
        obs, level, total = (
            running.memory.newest.copy(),
            running.game.level_seeds(),
            running.episode.total,
        )
        self.actor.step(running, action)
        reward = np.array([running.episode.total - total], np.float32)
        self._steps.setdefault(running, []).append((obs, action, reward, level))
        if running.done:
            self._finish(running, self._steps.pop(running))

    def act(self, running: Sequence[RunningEpisode]) -> Array:
        return self.actor.act(running)

    def _finish(self, running: RunningEpisode, steps: list[tuple[Array, ...]]) -> None:
        columns = map(np.concatenate, zip(*steps, strict=True))
        arrays = dict(zip(("obs", "actions", "rewards", "level_seeds"), columns, strict=True))
        running.episode.trajectory = arrays
        if self.folder:
            path, content = (
                self.folder / f"{self.prefix}-{running.task.index:06d}.npz",
                io.BytesIO(),
            )
            np.savez_compressed(content, game=running.task.game, **arrays)
            with naming(self.folder):
                self.folder.mkdir(parents=True, exist_ok=True)
            write_whole(path, content.getvalue())
            running.episode.trajectory = path.name
