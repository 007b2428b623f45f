"""Records the steps of episodes, in memory or as one file per episode.

The rows are the game's own steps, from inside any wrappers, so that they replay in the plain game.
"""

import zipfile
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import numpy as np
from isal import isal_zlib

from train_procgen.arrays import Array, Batch
from train_procgen.core.policy import Policy
from train_procgen.envs.vec_env import wrappers_with
from train_procgen.evaluation.actors import Actor
from train_procgen.evaluation.episodes import RunningEpisode
from train_procgen.evaluation.levels import Task
from train_procgen.methods.base import Addon
from train_procgen.settings.evaluation import AgentConfig
from train_procgen.settings.games import time_limit
from train_procgen.storage.files import make_folder, replacing

_BATCH = 96  # episodes at once. Each holds all of its frames until it ends
_BLOCK = 24  # a multiple of the rows that a CPU's matrix product takes at once


class RecordingActor(Actor):
    """Keeps each episode's steps in the episode, or writes them to the file `path_of` its task.

    With the probability `epsilon`, a uniformly random action takes the place of the policy's.
    Other threads compress the files, and `close` waits for them.
    """

    _records = True

    def __init__(
        self,
        policy: Policy,
        config: AgentConfig,
        addons: Sequence[Addon],
        path_of: Callable[[Task], Path] | None = None,
        epsilon: float = 0.0,
    ) -> None:
        super().__init__(policy, config, addons)
        self.batch_size = _BATCH
        self._path_of, self._epsilon = path_of, epsilon
        self._decisions: dict[RunningEpisode, Batch] = {}
        self._writers, self._writes = ThreadPoolExecutor(self.threads), deque[Future[None]]()
        self.steps = 0  # of the episodes that have ended

    def close(self) -> None:
        self._writers.shutdown()
        while self._writes:
            self._writes.popleft().result()

    def act(self, running: Sequence[RunningEpisode]) -> Array:
        logits, values = self.forward(running)
        chosen = self.choose(running, logits)
        actions = chosen.copy()
        for row, each in enumerate(running):
            own = slice(row, row + 1)
            self._decisions[each] = {"values": values[own], "policy_actions": chosen[own]}
            if self._epsilon and each.epsilon_rng.random() < self._epsilon:
                actions[row] = each.epsilon_rng.integers(logits.shape[1])
        return actions

    def step(self, running: RunningEpisode, action: Array) -> None:
        decision = self._decisions.pop(running)
        if self._addons and wrappers_with("observation", running.env):
            decision["policy_obs"] = running.memory.newest.copy()
        running.step(action)
        for step in reversed(running.steps):  # a wrapper may have stepped the game several times
            if "values" in step:
                break
            step |= decision
        if running.done:
            self._finish(running)

    def _forward(self, inputs: Batch) -> tuple[Array, Array, Array | None]:
        """Fill the batch up to whole blocks, as a matrix product rounds leftover rows apart."""
        count, given = len(inputs["obs"]), {n: x for n, x in inputs.items() if x is not None}
        rows = np.arange(count + -count % _BLOCK) % count
        full = {name: x[rows] for name, x in given.items()} if len(rows) > count else given
        logits, values, states = super()._forward(full)
        return logits[:count], values[:count], None if states is None else states[:count]

    def _finish(self, running: RunningEpisode) -> None:
        steps, episode = running.steps, running.episode
        arrays = {name: np.concatenate([step[name] for step in steps]) for name in steps[0]}
        if not (self._epsilon or wrappers_with("step", running.env)):
            del arrays["policy_actions"]
        is_last = np.arange(len(steps)) == len(steps) - 1
        is_cut = episode.capped or episode.timed_out or _ran_out_of_time(running, arrays)
        arrays |= {"terminated": is_last & (not is_cut), "truncated": is_last & is_cut}
        episode.trajectory, self.steps = arrays, self.steps + len(steps)
        steps.clear()
        if self._path_of:
            path, arrays["game"] = self._path_of(running.task), np.array(episode.game)
            self._writes.append(self._writers.submit(_write, path, arrays))
            episode.trajectory = path.name
            if len(self._writes) > 2 * self.threads:
                self._writes.popleft().result()


def _ran_out_of_time(running: RunningEpisode, arrays: Batch) -> bool:
    """Procgen does not say so. It is any end but a win in the last step that a level allows."""
    env, levels = running.task.single_level(), arrays["level_seeds"]
    is_late = (levels == levels[-1]).sum() >= time_limit(env.env_name, env.distribution_mode)
    return bool(env.is_procgen and is_late and not running.episode.won)


def _write(path: Path, arrays: Batch) -> None:
    """Write what `np.savez_compressed` does, but with ISA-L, which is up to four times as fast.

    Its best level makes Maze's files a fifth of the size that its default level does.
    """
    make_folder(path.parent)
    how = isal_zlib.ISAL_BEST_COMPRESSION, isal_zlib.DEFLATED, -isal_zlib.MAX_WBITS
    with replacing(path) as scratch, zipfile.ZipFile(scratch, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as file:
                # zipfile has no public way to take another implementation of deflate.
                vars(file)["_compressor"] = isal_zlib.compressobj(*how)
                np.save(file, array, allow_pickle=False)
