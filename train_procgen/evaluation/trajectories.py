"""Records the steps of evaluation episodes, in memory or as a data set of one file per episode."""

import io
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from train_procgen.arrays import Array
from train_procgen.core.policy import Policy
from train_procgen.evaluation.actors import Actor
from train_procgen.evaluation.episodes import RunningEpisode
from train_procgen.methods.base import Addon
from train_procgen.settings.evaluation import AgentConfig
from train_procgen.storage.files import naming, write_whole


class RecordingActor(Actor):
    """Keeps each episode's steps in the episode, or writes them to a file in `folder` as it ends.

    The files' names begin with `prefix`.
    """

    def __init__(
        self,
        policy: Policy,
        config: AgentConfig,
        addons: Sequence[Addon],
        folder: Path | None,
        prefix: str,
    ) -> None:
        super().__init__(policy, config, addons)
        self._folder, self._prefix = folder, prefix
        self._steps: dict[RunningEpisode, list[tuple[Array, ...]]] = {}

    def step(self, running: RunningEpisode, action: Array) -> None:
        obs, level = running.memory.newest.copy(), running.game.level_seeds()
        before = running.episode.total
        running.step(action)
        reward = np.array([running.episode.total - before], np.float32)
        self._steps.setdefault(running, []).append((obs, action, reward, level))
        if running.done:
            self._finish(running, self._steps.pop(running))

    def _finish(self, running: RunningEpisode, steps: list[tuple[Array, ...]]) -> None:
        columns = map(np.concatenate, zip(*steps, strict=True))
        arrays = dict(zip(("obs", "actions", "rewards", "level_seeds"), columns, strict=True))
        running.episode.trajectory = arrays
        if self._folder:
            path = self._folder / f"{self._prefix}-{running.task.index:06d}.npz"
            np.savez_compressed(content := io.BytesIO(), game=running.task.game, **arrays)
            with naming(self._folder):
                self._folder.mkdir(parents=True, exist_ok=True)
            write_whole(path, content.getvalue())
            running.episode.trajectory = path.name
