"""Runs a sweep's runs on this host, several at once, by the commands that a user would type."""

import logging
import os
import shlex
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import joblib

from train_procgen.errors import EXIT_RESUME_ME, UsageError
from train_procgen.runtime import cuda
from train_procgen.runtime.launcher import on_death_of_parent
from train_procgen.runtime.stopping import handle_signals
from train_procgen.settings.kinds import Switch
from train_procgen.settings.options import Fields
from train_procgen.settings.training import FLAGS
from train_procgen.storage.files import append, naming, write_whole
from train_procgen.storage.lock import is_locked, take_lock
from train_procgen.sweeps.edits import require_same_code
from train_procgen.sweeps.file import EVALUATE_FLAGS
from train_procgen.sweeps.state import (
    DONE,
    FAILED,
    FAILURE,
    LOCK,
    OUTPUT,
    STOPPED,
    CheckedRun,
    check_run,
)

log = logging.getLogger(__name__)
# `python -m` would import a fork's train_procgen from the current folder.
_MAIN = (
    "import sys; sys.path = list(filter(None, sys.path)); sys.argv[0] = 'train-procgen'; "
    "from train_procgen.__main__ import main; main()"
)
PROGRAM = (sys.executable, "-c", _MAIN)
_STOPS = (EXIT_RESUME_ME, *(c for n in (signal.SIGTERM, signal.SIGINT) for c in (-n, 128 + n)))


@dataclass(frozen=True)
class Slot:
    """The part of the host that one run at a time may use."""

    cores: list[int]  # empty: all
    environment: dict[str, str]


def deal_out(jobs: int) -> list[Slot]:
    """Divide the cores and the GPUs evenly. If there are more jobs than either, they share."""
    if jobs == 1:
        return [Slot([], {})]

    def share(items: Sequence[Any], job: int) -> list[Any]:
        start, end = (len(items) * each // jobs for each in (job, job + 1))
        return list(items[start : max(end, start + 1)])

    cores = sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else []
    numbers = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(len(cuda.cards())))))
    gpus = numbers.split(",")[: len(cuda.cards())]
    threads = {"LOKY_MAX_CPU_COUNT": str(-(-joblib.cpu_count() // jobs))}  # a quota may be less
    dealt = [",".join(share(gpus, job)) for job in range(jobs)]
    visible = [{"CUDA_VISIBLE_DEVICES": d, cuda.RUNS_PER_GPU: str(dealt.count(d))} for d in dealt]
    return [
        Slot(share(cores, job), threads | (visible[job] if gpus else {})) for job in range(jobs)
    ]


def commands_of(checked: CheckedRun) -> list[list[str]]:
    """The arguments of the train command and of the evaluate commands that the run still needs."""
    run, is_trained = checked.run, checked.is_trained
    commands = [] if is_trained else [["train", *_flags(run.settings, FLAGS), "--resume"]]
    for name in run.evaluations:
        if paths := checked.unevaluated(name) if is_trained else [run.folder]:
            spelt = [os.path.join(".", path) for path in paths]  # noqa: PTH118
            flags = _flags(checked.evaluation(name), EVALUATE_FLAGS)
            commands.append(["evaluate", *spelt, *flags, "--store", "--replace"])
    return commands


def _flags(settings: Mapping[str, Any], fields: Fields) -> list[str]:
    words = []
    for name, value in settings.items():
        if name in fields and isinstance(fields[name].metadata["kind"], Switch):
            words += [f"--{name}"] * value
        else:
            is_list = isinstance(value, tuple)
            words += [f"--{name}", *map(str, value)] if is_list else [f"--{name}={value}"]
    return words


class _Job:
    """One run's commands in turn. They inherit its lock, so it is held until they have ended."""

    def __init__(self, checked: CheckedRun, slot: Slot, lock: IO[bytes]) -> None:
        self.checked, self.slot, self._lock = checked, slot, lock
        self._output = checked.run.folder / OUTPUT
        self._commands = commands_of(checked)
        (checked.run.folder / FAILURE).unlink(missing_ok=True)
        self._start_next()

    def stop(self) -> None:
        self._process.terminate()

    def poll(self, is_stopping: bool) -> str | None:
        """The state in which the run has ended, or None while it goes on."""
        code = self._process.poll()
        if code is None:
            return None
        if not code and self._commands and not is_stopping:
            self._start_next()
            return None
        state = DONE if not (code or self._commands) else STOPPED
        if state == STOPPED and not is_stopping and code not in _STOPS:
            state = FAILED
            write_whole(self.checked.run.folder / FAILURE, f"{self._why(code)}\n".encode())
        self._lock.close()
        return state

    def _why(self, code: int) -> str:
        with self._output.open("rb") as output:
            output.seek(max(self._begins_at, self._output.stat().st_size - 2**12))
            lines = output.read().decode(errors="replace").strip().splitlines()
        if code in (1, 2) and lines:
            return lines[-1]
        return f"it was killed or crashed, with code {code}. The host may be out of memory"

    def _start_next(self) -> None:
        arguments, ranks = self._commands.pop(0), self.checked.run.ranks
        mpiexec = shutil.which("mpiexec", path=Path(sys.executable).parent) or "mpiexec"
        launcher = [mpiexec, "-np", str(ranks)] if ranks > 1 else []
        append(
            self._output, f"\n$ {shlex.join([*launcher, 'train-procgen', *arguments])}\n".encode()
        )
        self._begins_at = self._output.stat().st_size
        # Without these, a command would take itself for a rank of whatever started the sweep.
        launchers = ("PMI_", "PMIX_", "OMPI_COMM_", "SLURM_STEP_NUM_TASKS")
        inherited = {k: v for k, v in os.environ.items() if not k.startswith(launchers)}
        with naming(self._output), self._output.open("ab") as output:
            self._process = subprocess.Popen(
                [*launcher, *PROGRAM, *arguments],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                env=inherited | self.slot.environment,
                pass_fds=[self._lock.fileno()],
                start_new_session=True,  # Ctrl-C reaches it once, through the sweep
                preexec_fn=self._enter_slot,
            )

    def _enter_slot(self) -> None:
        on_death_of_parent(signal.SIGTERM)  # if the sweep is killed, its runs save and stop
        if self.slot.cores:
            os.sched_setaffinity(0, self.slot.cores)


def run_here(runs: Sequence[CheckedRun], jobs: int) -> dict[str, str | UsageError]:
    """Return the state in which each ended, or why it was refused, by name.

    A run that another job holds is waited for. Each is checked again when its turn comes, because
    another job may have begun it with other settings, or the user may have edited its code.
    """
    waiting, running = list(runs), list[_Job]()
    free, ended = deal_out(min(jobs, len(runs))), dict[str, str | UsageError]()
    stops, awaited = list[int](), set[str]()

    def stop(number: int, _frame: object) -> None:
        for job in running if not stops else ():
            job.stop()
        stops.append(number)

    handle_signals(stop)
    while running or (waiting and not stops):
        for checked in list(waiting):
            if stops or not free:
                break
            if not (lock := _claim(checked)):
                if checked.run.name not in awaited:
                    log.info(f"{checked.run.name}: another job has it")
                awaited.add(checked.run.name)
                continue
            waiting.remove(checked)
            if outcome := _reason_to_skip(checked):
                lock.close()
                ended[checked.run.name] = outcome
                continue
            running.append(job := _Job(checked, free.pop(0), lock))
            if stops:  # the signal came as it started
                job.stop()
            log.info(f"{checked.run.name}: started")
        time.sleep(0.1)
        for job in list(running):
            if state := job.poll(bool(stops)):
                running.remove(job)
                free.append(job.slot)
                ended[job.checked.run.name] = state
                done = f"{[*ended.values()].count(DONE)} of {len(runs)}"
                outcome = f"{DONE} ({done}){_scores_of(job.checked)}" if state == DONE else state
                log.info(f"{job.checked.run.name}: {outcome}")
    return ended


def _scores_of(checked: CheckedRun) -> str:
    scores = (f"{levels} {score:.2f}" for levels, score in checked.final_scores().items())
    return "".join(f", {score}" for score in scores)


def _reason_to_skip(checked: CheckedRun) -> str | UsageError | None:
    try:
        require_same_code([check_run(checked.run).run])
        return DONE if checked.is_done else None
    except UsageError as error:
        return error


def _claim(checked: CheckedRun) -> IO[bytes] | None:
    folder = checked.run.folder
    with naming(folder), suppress(BlockingIOError):
        folder.mkdir(parents=True, exist_ok=True)
        return None if is_locked(folder / ".lock") else take_lock(folder / LOCK, patience=0)
    return None
