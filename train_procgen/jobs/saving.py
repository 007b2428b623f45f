"""Holds the last whole update in memory, and writes it as a checkpoint when one is due."""

import time
from dataclasses import replace
from typing import Any

from train_procgen.arrays import State
from train_procgen.errors import UsageError
from train_procgen.ppo2.agent import Agent
from train_procgen.ppo2.trainer import Trainer
from train_procgen.runs.checkpoint import Checkpoint
from train_procgen.runs.folder import RunFolder

_SAVE_EVERY_SECONDS = 300
_TIMED_CHECKPOINTS_KEPT = 5


def checkpoint_of(agent: Agent, settings: dict[str, Any]) -> Checkpoint:
    optimizer = agent.optimizer.export_state() if agent.team.is_learner else None
    return Checkpoint(agent.policy.spec, agent.policy.get_weights(), optimizer, settings)


def restore(agent: Agent, checkpoint: Checkpoint, path: object) -> None:
    try:
        agent.restore(checkpoint.weights, checkpoint.optimizer)
    except UsageError as error:
        raise UsageError(f"{path} does not fit this model: {error}") from None


class Saver:
    """`folder` is None on all ranks but the root, and there too if nothing is to be written."""

    def __init__(
        self, trainer: Trainer, folder: RunFolder | None, settings: dict[str, Any]
    ) -> None:
        self._trainer, self._folder, self._settings = trainer, folder, settings
        self._world = trainer.agent.team.world
        self._unsaved: State | None = None  # this rank's part of the last whole update
        self._common: tuple[Checkpoint, State] | None = None
        self._saved_at = time.monotonic()
        self.update = trainer.update

    def note_update(self, elapsed: float, best: State | None) -> None:
        """Collective. A copy is taken now, because a stop may come in the middle of the next."""
        trainer = self._trainer
        self.update, self._unsaved = trainer.update, trainer.export_state()
        if self._folder:
            progress = {"roles": trainer.plan.roles, "elapsed": elapsed, "best": best}
            self._common = checkpoint_of(trainer.agent, self._settings), progress
        is_best = best is not None and best["update"] == self.update
        if self._world.broadcast(self._folder is not None and (is_best or self._is_due())):
            self.save()

    def _is_due(self) -> bool:
        interval = self._trainer.plan.config.save_interval
        if self.update == self._trainer.plan.updates:
            return True
        if interval is None:
            return time.monotonic() - self._saved_at > _SAVE_EVERY_SECONDS
        return interval > 0 and self.update % interval == 0

    def save(self) -> None:
        """Collective: write the last whole update, unless that has been done."""
        if self._unsaved is None:
            return
        ranks, self._unsaved = self._world.gather(self._unsaved), None
        if self._folder and self._common:
            model, progress = self._common
            config = self._trainer.plan.config
            keep = config.keep_checkpoints
            if keep is None:
                keep = _TIMED_CHECKPOINTS_KEPT if config.save_interval is None else 0
            checkpoint = replace(model, update=self.update, progress=progress | {"ranks": ranks})
            self._folder.save(checkpoint, keep, (progress["best"] or {}).get("update"))
        self._saved_at = time.monotonic()
