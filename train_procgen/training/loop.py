"""The training loop: update, evaluate, log, save and show. All ranks run it in step."""

import shlex
import time
import warnings
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from datetime import datetime, timezone
from typing import Any

from train_procgen.arrays import Metrics, State
from train_procgen.cli.screen import say
from train_procgen.cli.training import show_summary, showing_updates
from train_procgen.errors import Interrupted
from train_procgen.runtime.stopping import StopRequest
from train_procgen.settings.level_history import why_none_is_unseen
from train_procgen.settings.plan import TEST_WORKER
from train_procgen.storage.folder import RunFolder
from train_procgen.storage.record import PER_LAUNCH, RunMetadata, package_versions, write_metadata
from train_procgen.storage.wandb_link import WandbLink
from train_procgen.training.saver import Saver
from train_procgen.training.trainer import PhaseProgress, Trainer
from train_procgen.training.validator import Validator


@dataclass
class TrainingLoop:
    trainer: Trainer
    metadata: RunMetadata
    folder: RunFolder | None  # on rank 0 only
    progress: State  # of the checkpoint that is resumed, or empty
    log_interval: int = 1
    more_metrics: Callable[[], Metrics] = dict
    after_update: Callable[[int], Any] | None = None
    _wandb: WandbLink | None = None

    def run(self, stop: StopRequest | None = None) -> None:
        """Train to the end of the budget, or save the last whole update and raise Interrupted."""
        trainer = self.trainer
        saver = Saver(trainer, self.folder, self.metadata)
        if stop:
            stop.start_training(trainer.plan.config.max_hours)
            trainer.agent.poll = stop.poll
        if trainer.agent.workers.world.is_root:
            self._announce()
        try:
            self._run_updates(saver, stop)
        except Interrupted:
            saver.save()
            if self.folder and stop:
                say(
                    f"stopped by {stop.reason or 'a request to another rank'} with "
                    f"{saver.update} of {trainer.plan.updates} updates saved. To go on, use: "
                    f"--resume --log_dir {shlex.quote(str(self.folder.path))}"
                )
            raise
        finally:
            if self._wandb:
                self._wandb.close(wait=trainer.update == trainer.plan.updates)

    def _announce(self) -> None:
        """Record this launch in the run folder, and print the summary."""
        plan, compute = self.trainer.plan, self.trainer.agent.compute
        if why := self._why_test_levels_are_seen():
            plan = plan.changed(f"warning: this run's test levels may not be unseen: {why}")
        if self.folder:
            launch = {
                "time": datetime.now(timezone.utc).isoformat(timespec="seconds"),
                "from_update": self.trainer.update,
                "roles": plan.roles,
                **{name: getattr(plan.config, name) for name in PER_LAUNCH},
                **vars(compute),
                "notes": plan.notes,
                "test_levels_not_unseen": why,
                "versions": package_versions(),
            }
            metadata = replace(self.metadata, launches=[*self.metadata.launches, launch])
            is_resumed = bool(self.metadata.launches)
            if not is_resumed and self.folder.holds_only_settings():
                self.folder.set_aside(copied=[self.folder.metadata_path])
            write_metadata(self.folder.metadata_path, metadata)
            is_exact = bool(self.progress) and not any("not exact" in n for n in plan.notes)
            self.folder.rewind(self.trainer.update, is_resumed=is_resumed, is_exact=is_exact)
            plan = plan.changed(*self.folder.notes)
            if plan.config.wandb_project:
                self._wandb = WandbLink(self.folder.path, metadata, say)
        path = self.folder.path if self.folder else None
        show_summary(plan, self.metadata.settings, compute, path)

    def _why_test_levels_are_seen(self) -> str | None:
        """Say why, if the run measures a gap that its weights' earlier training undermines."""
        config, agent = self.trainer.plan.config, self.trainer.agent
        measures_a_gap = config.eval_interval or agent.workers.has_test_workers
        if not (measures_a_gap and config.num_levels and "env_name" in self.metadata.settings):
            return None
        return why_none_is_unseen(agent.trained_on, config)

    def _run_updates(self, saver: Saver, stop: StopRequest | None) -> None:
        trainer, plan = self.trainer, self.trainer.plan
        stopwatch, is_root = trainer.agent.stopwatch, trainer.agent.workers.world.is_root
        validator = Validator(trainer.agent, self.folder, self.progress.get("best"))
        start = time.monotonic() - self.progress.get("elapsed", 0)

        def on_phase(progress: PhaseProgress) -> None:
            with stopwatch.timing("saving"):
                elapsed = time.monotonic() - start
                saver.in_extra_phase(elapsed, validator.best, is_over=progress is None)
            if display and progress and not (stop and stop.reason):
                display.show_phase(trainer.update, *progress)

        with showing_updates(plan, trainer.update) if is_root else nullcontext() as display:
            while trainer.update < plan.updates:
                metrics = trainer.run_update(on_phase)
                with stopwatch.timing("evaluation"):
                    metrics |= validator.run(trainer.update) | self.more_metrics()
                elapsed = time.monotonic() - start
                metrics |= stopwatch.lap() | {"misc/time_elapsed": elapsed}
                with stopwatch.timing("logging"):
                    is_due = trainer.update % self.log_interval == 0 or trainer.update == 1
                    rows = self._log(metrics) if is_due else {}
                    self._warn_of_a_slow_test_worker(rows)
                    if self._wandb and rows:
                        self._wandb.log(rows, validator.video)
                with stopwatch.timing("saving"):
                    saver.after_update(elapsed, validator.best)
                # After Ctrl-C a print can kill the job, so nothing is shown until all is saved.
                if display and rows and not (stop and stop.reason):
                    display.show_update(rows)
                if self.after_update:
                    self.after_update(trainer.update)

    def _warn_of_a_slow_test_worker(self, rows: dict[str, Metrics]) -> None:
        nsteps = self.trainer.plan.config.nsteps
        if rows.get(TEST_WORKER, {}).get("misc/rollout_steps", nsteps) < nsteps / 2:
            warnings.warn(
                "the test workers play under half of their steps before the learners go on, so "
                "their returns lag (see misc/rollout_steps). Give them more cores, or a GPU",
                stacklevel=1,
            )

    def _log(self, metrics: Metrics) -> dict[str, Metrics]:
        """Write one row for the learners and one for the test workers. Rank 0 gets them back."""
        workers = self.trainer.agent.workers
        everyone = workers.world.gather((workers.role, metrics))
        roles = dict.fromkeys(role for role, _ in everyone)
        rows = {role: _mean([row for its, row in everyone if its == role]) for role in roles}
        if self.folder:
            for role, row in rows.items():
                self.folder.log(role, row)
        return rows


def _mean(rows: Sequence[Metrics]) -> Metrics:
    """Each column's mean over the ranks that have it. Counters stay whole numbers."""
    result = {}
    for column in dict.fromkeys(column for row in rows for column in row):
        values = [row[column] for row in rows if column in row]
        result[column] = values[0] if len(set(values)) == 1 else sum(values) / len(values)
    return result
