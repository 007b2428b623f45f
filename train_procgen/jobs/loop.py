"""The one training loop: update, evaluate, log, save, show. Every rank runs it in step."""

import shlex
import time
from collections.abc import Callable, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field, replace
from datetime import datetime, timezone
from typing import Any

from train_procgen.arrays import State
from train_procgen.errors import Interrupted
from train_procgen.jobs.saving import Saver
from train_procgen.jobs.validation import Validator
from train_procgen.parallel.stopping import StopRequest, never
from train_procgen.ppo2.trainer import Columns, Trainer
from train_procgen.runs.folder import RunFolder
from train_procgen.runs.record import PER_LAUNCH, Record, package_versions, write_record
from train_procgen.runs.wandb_link import WandbLink
from train_procgen.terminal.screen import say
from train_procgen.terminal.training import show_summary, showing_updates


@dataclass
class TrainingLoop:
    trainer: Trainer
    record: Record
    folder: RunFolder | None  # on the root only
    progress: State = field(default_factory=dict)  # of the checkpoint that is resumed
    stop: StopRequest | None = None
    log_interval: int = 1
    more_columns: Callable[[], Columns] = dict
    after_update: Callable[[int], Any] | None = None
    _wandb: WandbLink | None = None

    def run(self) -> None:
        """Train to the end of the budget, or save the last whole update and raise Interrupted."""
        trainer = self.trainer
        trainer.agent.compile()
        saver = Saver(trainer, self.folder, self.record.settings)
        if self.stop:
            self.stop.start_training(trainer.plan.config.max_hours)
        if trainer.agent.team.world.is_root:
            self._announce()
        try:
            self._do_updates(saver)
        except Interrupted:
            saver.save()
            if self.folder and self.stop:
                with suppress(OSError):  # Ctrl-C may have ended the reader of a pipe
                    say(
                        f"stopped by {self.stop.reason or 'a request to another rank'} with "
                        f"{saver.update} of {trainer.plan.updates} updates saved. To go on, use: "
                        f"--resume --log_dir {shlex.quote(str(self.folder.path))}"
                    )
            raise
        finally:
            if self._wandb:
                self._wandb.close(wait=trainer.update == trainer.plan.updates)

    def _announce(self) -> None:
        plan, compute = self.trainer.plan, self.trainer.agent.compute
        if self.folder:
            launch = {
                "time": datetime.now(timezone.utc).isoformat(timespec="seconds"),
                "from_update": self.trainer.update,
                "roles": plan.roles,
                **{name: getattr(plan.config, name) for name in PER_LAUNCH},
                **vars(compute),
                "notes": plan.notes,
                "versions": package_versions(),
            }
            record = replace(self.record, launches=[*self.record.launches, launch])
            write_record(self.folder.record_path, record)
            self.folder.rewind(self.trainer.update)
            if plan.config.wandb_project:
                self._wandb = WandbLink(self.folder.path, record, say)
        path = self.folder.path if self.folder else None
        show_summary(plan, self.record.settings, compute.describe(), path)

    def _do_updates(self, saver: Saver) -> None:
        trainer, world = self.trainer, self.trainer.agent.team.world
        poll, stopwatch = self.stop.poll if self.stop else never, trainer.agent.stopwatch
        validator = Validator(trainer.agent, trainer.plan, self.folder, self.progress.get("best"))
        start = time.monotonic() - self.progress.get("elapsed", 0)
        screen = showing_updates(trainer.plan, trainer.update) if world.is_root else nullcontext()
        with screen as show:
            while trainer.update < trainer.plan.updates:
                columns = trainer.advance(poll)
                with stopwatch.timing("evaluation"):
                    columns |= validator.run(trainer.update, poll) | self.more_columns()
                elapsed = time.monotonic() - start
                columns |= stopwatch.lap() | {"misc/time_elapsed": elapsed}
                with stopwatch.timing("logging"):
                    due = trainer.update % self.log_interval == 0 or trainer.update == 1
                    rows = self._log(columns) if due else {}
                    if self._wandb and rows:
                        self._wandb.log(rows, validator.video)
                with stopwatch.timing("saving"):
                    saver.note_update(elapsed, validator.best)
                # After Ctrl-C a print can kill the job, so nothing is shown until all is saved.
                if show and rows and not (self.stop and self.stop.reason):
                    show(rows)
                if self.after_update:
                    self.after_update(trainer.update)

    def _log(self, columns: Columns) -> dict[str, Columns]:
        team = self.trainer.agent.team
        everyone = team.world.gather((team.role, columns))
        roles = dict.fromkeys(role for role, _ in everyone)
        rows = {role: _mean([row for its, row in everyone if its == role]) for role in roles}
        if self.folder:
            for role, row in rows.items():
                self.folder.log(role, row)
        return rows


def _mean(rows: Sequence[Columns]) -> Columns:
    """Each column's mean over the ranks that have it. Counters stay whole numbers."""
    result = {}
    for column in dict.fromkeys(column for row in rows for column in row):
        values = [row[column] for row in rows if column in row]
        result[column] = values[0] if len(set(values)) == 1 else sum(values) / len(values)
    return result
