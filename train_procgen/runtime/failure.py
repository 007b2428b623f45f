"""Ends the whole job when one rank fails. Otherwise the other ranks would wait for ever."""

import os
import sys
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from types import TracebackType
from typing import NoReturn

from train_procgen.errors import EXIT_FAILED, EXIT_REFUSED, UsageError
from train_procgen.runtime.launcher import die_with_launcher, refuse_foreign_launcher
from train_procgen.runtime.ranks import Comm, Notices, Ranks
from train_procgen.silence import quietly

_FAILURE_TAG, _REFUSAL_TAG = 30000, 30001


def join_job(comm: Comm | None = None) -> Ranks:
    """Return the ranks of `comm`, or all ranks, and make a failure on one rank end them all."""
    if comm is None:
        refuse_foreign_launcher()
    elif not hasattr(comm, "Get_rank"):
        raise UsageError(f"comm must be a communicator of mpi4py, or None, not {comm!r}")
    die_with_launcher()
    if Ranks().size > 1 and getattr(sys.excepthook, "func", None) is not _end_job_on_exception:
        sys.excepthook = partial(_end_job_on_exception, sys.excepthook)
    return Ranks(comm)


def end_job(message: str, code: int) -> NoReturn:
    """Show `message` and end every rank. If several fail at once, only one of them prints."""
    world = Ranks()
    if world.size == 1:
        print(message, file=sys.stderr)
        sys.exit(code)
    if not _may_speak(world):
        time.sleep(10)  # the rank that reports the failure aborts this rank much sooner
    with suppress(OSError):
        print(message, file=sys.stderr, flush=True)
    _abort(world, code)


def leave_together(code: int) -> NoReturn:
    """End the job with `code` as soon as every rank has called this.

    Unloading TensorFlow on every rank takes seconds, which a pre-empted job does not have. If the
    launcher killed a rank during that time, it would report the kill instead of `code`.
    """
    world = Ranks()
    if world.size == 1:
        sys.exit(code)
    _remove_shared_memory()
    world.exchange(None)
    if not world.is_root:
        time.sleep(10)
    _abort(world, code)


def _abort(world: Ranks, code: int) -> NoReturn:
    _remove_shared_memory()
    with suppress(OSError):
        sys.stdout.flush()
    time.sleep(0.2)  # give the launcher time to forward the output
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)  # hide MPI's own message about the abort
    world.comm.Abort(code)


def _remove_shared_memory() -> None:
    """Delete this job's file in /dev/shm, which MPICH deletes only after a clean shutdown."""
    with suppress(OSError):
        for word in set(Path("/proc/self/maps").read_text(errors="replace").split()):
            if word.startswith("/dev/shm/mpich_"):
                Path(word).unlink(missing_ok=True)


def refuse(message: str) -> NoReturn:
    """Exit with code 2 and one message. Abort the job unless all ranks refuse within a second."""
    world = Ranks()
    refusals = Notices(world, _REFUSAL_TAG)
    refusals.send()
    deadline = time.monotonic() + 1
    while len(refusals.senders()) < world.size - 1:
        if time.monotonic() > deadline:
            end_job(message, EXIT_REFUSED)
        time.sleep(0.005)
    # All ranks have refused, but one may have timed out and be about to print the message.
    if world.is_root and message and not Notices(world, _FAILURE_TAG).senders():
        print(message, file=sys.stderr, flush=True)
    sys.exit(EXIT_REFUSED)


def _may_speak(world: Ranks) -> bool:
    """Whether this rank reports the failure: the first to fail does, or in a tie the lowest."""
    claims = Notices(world, _FAILURE_TAG)
    if claims.senders():
        return False
    claims.send()
    for _ in range(50):
        time.sleep(0.01)
        if any(rank < world.rank for rank in claims.senders()):
            return False
    return True


def _end_job_on_exception(
    previous_hook: Callable[..., object],
    kind: type[BaseException],
    error: BaseException,
    trace: TracebackType | None,
) -> None:
    if previous_hook is not sys.__excepthook__:  # such as an error tracker; silence its output
        with suppress(Exception), quietly():
            previous_hook(kind, error, trace)
    details = "".join(traceback.format_exception(kind, error, trace))
    end_job(f"rank {Ranks().rank} failed:\n{details}".rstrip(), EXIT_FAILED)
