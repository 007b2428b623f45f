"""The run folder: locking it, logging to it and saving in it. Only rank 0 uses it."""

import logging
import os
import re
import shutil
import tempfile
import time
from collections.abc import Sequence
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import IO

from train_procgen.errors import DamagedCheckpointError, UsageError
from train_procgen.settings.spec import LEARNER, TEST_WORKER
from train_procgen.storage import files
from train_procgen.storage.checkpoint import Checkpoint, write_checkpoint
from train_procgen.storage.lock import take_lock
from train_procgen.storage.logs import Log, Row, is_as_written, read_rows
from train_procgen.storage.lookup import (
    Found,
    checkpoint_path,
    numbered_checkpoints,
    open_checkpoint,
    whole_checkpoints,
)
from train_procgen.storage.record import RECORD_NAME, read_record

log = logging.getLogger(__name__)
_LOGS = {LEARNER: ("progress.csv", "train"), TEST_WORKER: ("progress-test.csv", "test")}
_OWN_SCRATCH = re.compile(r"\.(config\.json|progress.*\.csv|.*\.safetensors|best-.*)\.\d+\.partial")


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.record_path = path / RECORD_NAME
        self.checkpoints = path / "checkpoints"
        self.mid_phase_path = self.checkpoints / "mid-phase.safetensors"
        self._lock: IO[bytes] | None = None
        self._made_here = False
        self._logs: dict[str, Log] = {}

    @classmethod
    def unused(cls, name: str) -> "RunFolder":
        """Make a folder under logs/ that no other job has or will get."""
        stem = f"{time.strftime('%Y%m%d-%H%M%S')}-{name}"
        for attempt in count(1):
            path = Path("logs", stem if attempt == 1 else f"{stem}-{attempt}")
            try:
                path.mkdir(parents=True)
                break
            except OSError as error:
                if not os.path.exists(path):
                    raise UsageError(f"cannot make {path}: {error}. Give --log_dir") from None
        folder = cls(path)
        folder._made_here = True
        return folder

    def holds_a_run(self) -> bool:
        return any(os.path.exists(self.path / name) for name in files.RUN_FILES)

    def _holds_only_settings(self) -> bool:
        """Whether its run never finished an update, so that replacing it loses no work."""
        has_logs = any(os.path.exists(self.path / name) for name, _ in _LOGS.values())
        with suppress(OSError, UsageError):
            read_record(self.path)
            return not (has_logs or (self.checkpoints.exists() and os.listdir(self.checkpoints)))  # noqa: PTH208
        return False

    def holds_work(self) -> bool:
        return self.holds_a_run() and not self._holds_only_settings()

    def refuse_to_overwrite(self, *, can_resume: bool) -> None:
        if self.holds_work():
            advice = ", or continue that run with --resume" if can_resume else ""
            raise UsageError(
                f"--log_dir {self.path} already holds a run: choose another folder{advice}"
            )

    def lock(self) -> None:
        """Make the folder if need be, and keep other jobs out of it until `release`."""
        try:
            is_new = self._made_here or not self.path.exists()
            self.path.mkdir(parents=True, exist_ok=True)
            self._lock = self._lock or take_lock(self.path / ".lock")
            self._made_here = is_new
        except BlockingIOError:
            raise UsageError(f"--log_dir {self.path} is being written by another job") from None
        except OSError as error:
            raise UsageError(f"--log_dir {self.path} cannot be written: {error}") from None

    def release(self) -> None:
        """A folder that was made for a run that never began is removed again."""
        if self._lock is None:
            return
        if self._made_here and not self.holds_a_run():
            with suppress(OSError):
                (self.path / ".lock").unlink()
                self.path.rmdir()
        self._lock.close()

    def read_logs(self, last_update: int) -> dict[str, list[Row]]:
        return {role: read_rows(self.path / name, last_update) for role, (name, _) in _LOGS.items()}

    def rewind(self, update: int, *, is_resumed: bool = False, is_exact: bool = False) -> None:
        """Make the folder what it was after `update`, and open its logs.

        A checkpoint of a later update must be damaged, and is set aside. The logs are copied
        aside too, unless they lose only rows that an exact resume will compute again.
        """
        rows = self.read_logs(update)
        with files.naming(self.path):
            self.checkpoints.mkdir(exist_ok=True)
            for place in (self.path, self.checkpoints, self.path / "videos"):
                for scratch in place.glob(f".*{files.PARTIAL}"):
                    if _OWN_SCRATCH.fullmatch(scratch.name):
                        scratch.unlink()
            later = [p for n, p in numbered_checkpoints(self.checkpoints).items() if n > update]
            tables = [path for name, _ in _LOGS.values() if (path := self.path / name).exists()]
            end = float("inf") if is_exact else update
            if later or not all(is_as_written(table, end) for table in tables):
                self.set_aside(copied=tables, moved=later)
        for role, (name, events) in _LOGS.items():
            table, events_folder = self.path / name, self.path / "tensorboard" / events
            self._logs[role] = Log(table, events_folder, rows[role], is_resumed=is_resumed)

    def set_aside(self, *, copied: Sequence[Path] = (), moved: Sequence[Path] = ()) -> None:
        with files.naming(self.path):
            aside = Path(tempfile.mkdtemp(prefix="set-aside-", dir=self.path))
            for path in copied:
                files.sync(Path(shutil.copy(path, aside)))
            for path in moved:
                shutil.move(path, aside)  # checkpoints/ may be a link to another disk
        log.info(f"kept {', '.join(path.name for path in (*copied, *moved))} in {aside}")

    def log(self, role: str, row: Row) -> None:
        self._logs[role].write(row)

    def save(self, checkpoint: Checkpoint, keep: int, best_update: int | None) -> None:
        """Write `checkpoint`; only then prune to the newest `keep` (0: all) and the best."""
        for each in self._logs.values():
            each.sync()
        write_checkpoint(checkpoint_path(self.checkpoints, checkpoint.update or 0), checkpoint)
        with files.naming(self.mid_phase_path):
            self.mid_phase_path.unlink(missing_ok=True)
        for update, path in list(numbered_checkpoints(self.checkpoints).items())[:-keep]:
            if update != best_update:
                with files.naming(path):
                    path.unlink(missing_ok=True)

    def save_mid_phase(self, checkpoint: Checkpoint) -> None:
        """Write the state within an algorithm's extra phase, which only a resume reads."""
        write_checkpoint(self.mid_phase_path, checkpoint)

    def newest_checkpoint(self) -> Found | None:
        """The checkpoint to resume from."""
        found = next(whole_checkpoints(self.checkpoints), None)
        if os.path.exists(self.mid_phase_path):
            try:
                later = open_checkpoint(self.mid_phase_path)
            except DamagedCheckpointError as damage:
                log.warning(f"{damage}; passing over it")
                return found
            if not found or (later.update or 0) >= (found[1].update or 0):
                return self.mid_phase_path, later
        return found

    def video_path(self, update: int) -> Path:
        files.make_folder(self.path / "videos")
        return self.path / "videos" / f"best-{update:06d}.mp4"
