"""Deals with the launcher, such as mpiexec or srun, that started this rank."""

import ctypes
import errno
import os
import select
import signal
import sys
import time
from contextlib import suppress
from functools import cache
from pathlib import Path

import psutil

from train_procgen.errors import UsageError
from train_procgen.runtime.ranks import Ranks, library_version

# The variables in which launchers pass the job's size and the rank, innermost launcher first.
_ANNOUNCEMENTS = (
    ("OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_RANK"),
    ("PMI_SIZE", "PMI_RANK"),
    ("SLURM_STEP_NUM_TASKS", "SLURM_PROCID"),
)
_PR_SET_PDEATHSIG = 1


def _announcement() -> tuple[str, str] | None:
    return next((names for names in _ANNOUNCEMENTS if names[0] in os.environ), None)


def refuse_foreign_launcher() -> None:
    """Refuse a launcher of another MPI, under which each process would be the only rank."""
    names = _announcement()
    if names is None or Ranks().size > 1 or os.environ[names[0]] == "1":
        return
    if os.environ.get(names[1], "0") != "0":
        time.sleep(1)  # let rank 0 print first: the launcher may kill it when any rank exits
        raise UsageError
    raise UsageError(
        f"the launcher started {os.environ[names[0]]} ranks ({names[0]}), but each sees a world "
        f"of size 1: the launcher belongs to another MPI than the loaded one "
        f"({library_version()}). Use {Path(sys.executable).with_name('mpiexec')}, or see "
        "docs/clusters.md to use the system's MPI"
    )


def die_with_launcher() -> None:
    """Have Linux kill this rank when its parent, the launcher's proxy process, dies."""
    if _announcement():
        on_death_of_parent(signal.SIGKILL)


def on_death_of_parent(number: int) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, number)


def is_own_process() -> bool:
    """Whether this process is one of our commands or one rank of many, and not a user's script."""
    main = getattr(getattr(sys.modules.get("__main__"), "__spec__", None), "name", "")
    script = Path(sys.argv[0] if sys.argv else "").name
    return Ranks().size > 1 or main.startswith("train_procgen.") or script == "train-procgen"


def terminal_width() -> int | None:
    """The width of the terminal on which this rank's output ends up, or None if there is none.

    Under mpiexec every rank writes to a pipe, so this function checks the launcher's own output.
    """
    with suppress(OSError, AttributeError):
        if pid := _launcher_pid():
            with open(_open_output(pid, 1), "wb") as output:
                return os.get_terminal_size(output.fileno()).columns or 80
        if sys.stdout.isatty():
            return os.get_terminal_size(sys.stdout.fileno()).columns or 80
    return None


def launcher_output_is_closed(descriptor: int) -> bool:
    """Whether the launcher's standard output (1) or error (2) is a closed pipe or terminal."""
    if not (pid := _launcher_pid()):
        return False
    try:
        with open(_open_output(pid, descriptor), "wb") as output:
            watcher = select.poll()
            watcher.register(output, 0)  # errors and hang-ups are always reported
            return bool(watcher.poll(0))
    except OSError as error:
        return error.errno == errno.EIO


def _open_output(pid: int, descriptor: int) -> int:
    return os.open(f"/proc/{pid}/fd/{descriptor}", os.O_WRONLY | os.O_NOCTTY | os.O_NONBLOCK)


@cache
def _launcher_pid() -> int | None:
    with suppress(OSError, psutil.Error):
        for parent in psutil.Process().parents() if _announcement() else []:
            if parent.name().startswith(("mpiexec", "mpirun", "srun")):
                return parent.pid
    return None
