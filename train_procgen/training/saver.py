"""Holds the last whole update in memory, and writes it as a checkpoint when one is due."""

import time
from dataclasses import replace

from train_procgen.arrays import State
from train_procgen.build import checkpoint_of
from train_procgen.runs.checkpoint import Checkpoint
from train_procgen.runs.folder import RunFolder
from train_procgen.runs.metadata import RunMetadata
from train_procgen.training.trainer import Trainer

_SAVE_EVERY_SECONDS = 300
_TIMED_CHECKPOINTS_KEPT = 5


class Saver:
    """All ranks call its methods together. Only rank 0 has a `folder`, and only it writes."""

    def __init__(self, trainer: Trainer, folder: RunFolder | None, metadata: RunMetadata) -> None:
        self._trainer, self._folder, self._metadata = trainer, folder, metadata
        self._world = trainer.agent.workers.world
        self._unsaved: State | None = None  # this rank's part of the last whole update
        self._common: tuple[Checkpoint, State] | None = None
        self._saved_at = time.monotonic()
        self.update = trainer.update

    def after_update(self, elapsed: float, best: State | None) -> None:
        """Copy the run's state now, because a stop may come in the middle of the next update."""
        trainer = self._trainer
        self.update, self._unsaved = trainer.update, trainer.export_state()
        if self._folder:
            progress = {"roles": trainer.plan.roles, "elapsed": elapsed, "best": best}
            progress["run_id"] = self._metadata.run_id
            self._common = checkpoint_of(trainer.agent, self._metadata.settings), progress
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
        """Write the last whole update, unless it has been written."""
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
