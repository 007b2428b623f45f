"""The training loop: update, evaluate, log, save and show. All ranks run it in step."""

import logging
import shlex
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from train_procgen.arrays import Metrics, State
from train_procgen.envs.vec_env import VecEnv
from train_procgen.errors import Interrupted, RunError
from train_procgen.runtime.stopping import StopRequest
from train_procgen.settings.level_history import History
from train_procgen.settings.spec import LEARNER, TEST_WORKER, RunSpec
from train_procgen.storage.folder import RunFolder
from train_procgen.storage.record import Ending, RunRecord
from train_procgen.storage.wandb_link import WandbLink
from train_procgen.training.notes import describe_ending
from train_procgen.training.saver import Saver
from train_procgen.training.trainer import PhaseProgress, Trainer
from train_procgen.training.validator import Validator

log = logging.getLogger(__name__)
Rows = Mapping[str, Metrics]  # one row of the log for each role
Callback = Callable[[Metrics], Any]


class ProgressView(Protocol):
    def show_update(self, rows: Rows) -> None: ...

    def show_phase(self, update: int, done: int, total: int) -> None: ...


# Opens the view of a run that has done so many updates.
Display = Callable[[RunSpec, int], AbstractContextManager[ProgressView]]


@dataclass(frozen=True)
class Hooks:
    """The arguments of `learn` and `run_experiment` that act in the loop."""

    log_interval: int = 1
    eval_env: VecEnv | None = None
    init_fn: Callable[[], Any] | None = None
    update_fn: Callable[[int], Any] | None = None
    callback: Callback | None = None


class TrainingLoop:
    """`progress` is that of the checkpoint that is resumed, or empty. The root has a `folder`."""

    def __init__(
        self,
        trainer: Trainer,
        record: RunRecord,
        trained_on: History,
        folder: RunFolder | None,
        progress: State,
        stop: StopRequest | None,
        hooks: Hooks,
    ) -> None:
        self._trainer, self._record, self._folder = trainer, record, folder
        self._stop, self._hooks, self._worker = stop, hooks, trainer.agent.worker
        self._saver = Saver(trainer, folder, record, trained_on)
        self._validator = Validator(
            trainer.agent, trained_on, folder, progress.get("best"), hooks.eval_env
        )
        self._start = time.monotonic() - progress.get("elapsed", 0)
        self._wandb: WandbLink | None = None
        self._view: ProgressView | None = None
        self._has_warned_of_lag = False

    def run(self, display: Display) -> None:
        """Train until the run is finished, or save the last whole update and raise Interrupted."""
        trainer, spec = self._trainer, self._record.spec
        if self._folder and spec.config.wandb_project:
            self._wandb = WandbLink(self._folder.path, self._record)
        if self._hooks.init_fn:
            self._hooks.init_fn()
        is_root = self._worker.group.world.is_root
        try:
            with display(spec, trainer.update) if is_root else nullcontext() as self._view:
                while not trainer.is_finished:
                    self._run_update()
            if is_root and trainer.ending:
                log.info(describe_ending(trainer.ending))
        except Interrupted:
            self._saver.save()
            if self._folder and self._stop:
                log.info(
                    f"stopped by {self._stop.reason or 'a request to another rank'} with "
                    f"{self._saver.update} of {spec.updates} updates saved. To continue, use: "
                    f"--resume --log_dir {shlex.quote(str(self._folder.path))}"
                )
            raise
        finally:
            if self._wandb:
                self._wandb.close(wait=trainer.is_finished)

    def _run_update(self) -> None:
        stopwatch, validator = self._worker.stopwatch, self._validator
        metrics, update = self._trainer.run_update(self._in_extra_phase), self._trainer.update
        with stopwatch.timing("evaluation"):
            metrics |= validator.run(update)
        elapsed = time.monotonic() - self._start
        metrics |= stopwatch.lap() | {"misc/time_elapsed": elapsed}
        with stopwatch.timing("logging"):
            is_due = update % self._hooks.log_interval == 0 or update == 1
            rows = self._log(metrics) if is_due or self._trainer.ending else {}
            failure = self._call_back(rows)
        with stopwatch.timing("saving"):
            self._saver.after_update(elapsed, validator.best)
            if failure:
                self._saver.save()
                raise failure
        if self._view and rows and self._may_print():
            self._view.show_update(rows)
        if self._hooks.update_fn:
            self._hooks.update_fn(update)

    def _call_back(self, rows: Rows) -> Exception | None:
        """End the run if the root's callback says so. Return the exception to raise, if any."""
        trainer, world, answer, failure = self._trainer, self._worker.group.world, None, None
        if self._hooks.callback and world.is_root:
            tests = {f"test/{name}": value for name, value in rows.get(TEST_WORKER, {}).items()}
            try:
                answer = self._hooks.callback(rows[LEARNER] | tests)
            except Exception as error:
                failure = error
        ends = isinstance(answer, bool | np.bool_) and bool(answer)
        ends, raised = world.broadcast((ends, failure and repr(failure)))
        if ends and not trainer.is_finished:
            trainer.ending = Ending(trainer.update, "the callback", "it returned True")
        return failure or (RunError(f"the callback raised {raised}") if raised else None)

    def _in_extra_phase(self, progress: PhaseProgress) -> None:
        with self._worker.stopwatch.timing("saving"):
            elapsed = time.monotonic() - self._start
            self._saver.in_extra_phase(elapsed, self._validator.best, is_over=progress is None)
        if self._view and progress and self._may_print():
            self._view.show_phase(self._trainer.update, *progress)

    def _may_print(self) -> bool:
        """After Ctrl-C a print can kill the job, so nothing is shown until all is saved."""
        return not (self._stop and self._stop.reason)

    def _log(self, metrics: Metrics) -> Rows:
        """Write one row for the learners and one for the test workers. The root gets them back."""
        group, nsteps = self._worker.group, self._worker.config.nsteps
        everyone = group.world.gather((group.role, metrics))
        roles = dict.fromkeys(role for role, _ in everyone)
        rows = {role: _mean([row for its, row in everyone if its == role]) for role in roles}
        if self._folder:
            for role, row in rows.items():
                self._folder.log(role, row)
        if self._wandb:
            self._wandb.log(rows, self._validator.video)
        is_lagging = rows.get(TEST_WORKER, {}).get("misc/rollout_steps", nsteps) < nsteps / 2
        if is_lagging and not self._has_warned_of_lag:
            self._has_warned_of_lag = True
            log.warning(
                "the test workers play under half of their steps before the learners go on, so "
                "their returns lag (see misc/rollout_steps). Give them more cores, or a GPU"
            )
        return rows


def _mean(rows: Sequence[Metrics]) -> Metrics:
    """Each column's mean over the ranks that have it. Counters stay whole numbers."""
    result = {}
    for column in dict.fromkeys(column for row in rows for column in row):
        values = [row[column] for row in rows if column in row]
        result[column] = values[0] if len(set(values)) == 1 else sum(values) / len(values)
    return result
