"""Holds a copy of the run's last consistent state, and writes it as a checkpoint when due."""

import time
from dataclasses import replace

from train_procgen.arrays import State
from train_procgen.settings.level_history import History
from train_procgen.storage.checkpoint import Checkpoint
from train_procgen.storage.folder import RunFolder
from train_procgen.storage.record import RunRecord, write_record
from train_procgen.storage.weights import checkpoint_of
from train_procgen.training.trainer import Trainer

_SAVE_EVERY_SECONDS = 300
_TIMED_CHECKPOINTS_KEPT = 5


class Saver:
    """All ranks call its methods together. Only rank 0 has a `folder`, and only it writes.

    The copy is taken after each update, because a stop may come in the middle of the next one.
    Within an extra phase, only the parts' state is copied at each step. The weights are read when
    they are needed, as they change only with the next optimizer step.
    """

    def __init__(
        self, trainer: Trainer, folder: RunFolder | None, record: RunRecord, trained_on: History
    ) -> None:
        self._trainer, self._folder, self._record = trainer, folder, record
        self._agent, self._config, self._trained_on = trainer.agent, record.spec.config, trained_on
        self._world = trainer.agent.worker.group.world
        self._own: State = {}  # this rank's state
        self._model: Checkpoint | None = None  # on rank 0, the weights and optimizers
        self._progress: State = {}
        self._is_unsaved = self._is_mid_phase = False
        self._steps_at_copy: int | None = None  # set while the weights have not been copied
        self._saved_at = time.monotonic()
        self.update = trainer.update

    def after_update(self, elapsed: float, best: State | None) -> None:
        self.update, self._is_mid_phase = self._trainer.update, False
        self._copy(elapsed, best)
        interval = self._config.save_interval
        is_due = self._is_time() if interval is None else interval and self.update % interval == 0
        is_best = best is not None and best["update"] == self.update
        if self._folder and (ending := self._trainer.ending):
            # This comes first: until the checkpoint exists, a resume pays no heed to the ending.
            write_record(self._folder.path, replace(self._record, ending=ending))
        self._save_if(bool(is_due or is_best or self._trainer.is_finished))

    def in_extra_phase(self, elapsed: float, best: State | None, *, is_over: bool) -> None:
        if is_over or self._steps_at_copy is None:
            if not self._is_mid_phase:
                self.save()  # evaluation reads whole updates only
            self._is_mid_phase = True
            self._copy(elapsed, best)
        self._progress["phase_is_over"] = is_over  # then a resume must not run it again
        if not is_over:
            self._own = self._own | self._agent.export_state()
            self._progress, self._is_unsaved = self._progress | {"elapsed": elapsed}, True
            self._steps_at_copy = self._agent.learners.steps
        self._save_if(self._config.save_interval != 0 and self._is_time())

    def save(self) -> None:
        """Write the copy, unless it has been written."""
        if not self._is_unsaved:
            return
        ranks, self._is_unsaved = self._world.gather(self._own), False
        self._saved_at = time.monotonic()
        if not (self._folder and self._model):
            return
        if self._steps_at_copy is not None:
            if self._steps_at_copy != self._agent.learners.steps:
                return  # the phase took a step and did not yield, so the last file must serve
            self._model = self._copy_model()
        progress = self._progress | {"ranks": ranks}
        checkpoint = replace(self._model, update=self.update, progress=progress)
        if self._is_mid_phase:
            self._folder.save_mid_phase(checkpoint)
            return
        keep = self._config.keep_checkpoints
        if keep is None:
            keep = _TIMED_CHECKPOINTS_KEPT if self._config.save_interval is None else 0
        self._folder.save(checkpoint, keep, (self._progress["best"] or {}).get("update"))

    def _copy(self, elapsed: float, best: State | None) -> None:
        self._own, self._is_unsaved, self._steps_at_copy = self._trainer.export_state(), True, None
        self._progress = {"roles": self._record.spec.roles, "elapsed": elapsed, "best": best}
        self._progress["run_id"] = self._record.run_id
        if self._folder:
            self._model = self._copy_model()

    def _copy_model(self) -> Checkpoint:
        network, settings = self._agent.worker.network, self._record.spec.settings
        return checkpoint_of(network, self._agent.learners, settings, self._trained_on)

    def _is_time(self) -> bool:
        return time.monotonic() - self._saved_at > _SAVE_EVERY_SECONDS

    def _save_if(self, is_due: bool) -> None:
        """Save on all ranks if it is due on the one that writes."""
        if self._world.broadcast(self._folder is not None and is_due):
            self.save()
