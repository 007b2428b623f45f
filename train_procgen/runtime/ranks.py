"""Collective operations over MPI: all ranks of a group must call them together.

A rank that waits in one of MPI's blocking calls keeps a core busy. The operations here sleep
while they wait.
"""

import pickle
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import numpy as np

from train_procgen.arrays import Array
from train_procgen.errors import Interrupted, UsageError
from train_procgen.runtime.mpi import MPI

T = TypeVar("T")
Comm = MPI.Intracomm


def _wait(request: MPI.Request) -> None:
    # Short sleeps are as fast as a blocking call. Longer ones keep a long wait near 1% of a core.
    start = time.monotonic()
    while not request.Test():
        waited = time.monotonic() - start
        time.sleep(min(max(waited / 100, 1e-4), 3e-3))


class Ranks:
    """A group of ranks. As in MPI, `root` is the rank that broadcasts and gathers.

    The root also reads files, writes files and prints. The root is rank 0, unless a user's program
    makes rank 0 a test worker.
    """

    def __init__(self, comm: Comm | None = None, root: int = 0) -> None:
        self.comm = MPI.COMM_WORLD if comm is None else comm
        self.rank = self.comm.Get_rank()
        self.size = self.comm.Get_size()
        self.root = root
        self.is_root = self.rank == root

    @classmethod
    def alone(cls) -> "Ranks":
        return cls(MPI.COMM_SELF)

    def split(self, colour: int) -> "Ranks":
        """Return the group of ranks that pass the same `colour`, in their current order."""
        _wait(self.comm.Ibarrier())  # Split blocks, so arrive at it together
        return Ranks(Comm(self.comm.Split(colour, self.rank)))

    def sum(self, values: Array) -> Array:
        """Sum over the ranks in place. A new buffer's page faults would cost more than the sum."""
        _wait(self.comm.Iallreduce(MPI.IN_PLACE, values, op=MPI.SUM))
        return values

    @contextmanager
    def racing(self, *, sets_the_pace: bool) -> Iterator[Callable[[], bool]]:
        """Let some ranks end a block early, once the ranks with `sets_the_pace` have finished it.

        Yields a function that says whether all of those ranks have left the block.
        """
        if not sets_the_pace:
            request = self.comm.Ibarrier()
        try:
            yield (lambda: False) if sets_the_pace else request.Test
        except Interrupted:  # any other exception ends the job, so it must not wait here
            _wait(self.comm.Ibarrier() if sets_the_pace else request)
            raise
        _wait(self.comm.Ibarrier() if sets_the_pace else request)

    def broadcast(self, value: T | None) -> T:
        """The root's value, on every rank."""
        if self.size == 1:
            return value  # type: ignore[return-value]
        data = _pack(value if self.is_root else None)
        length = np.array([data.size])
        _wait(self.comm.Ibcast(length, self.root))
        if not self.is_root:
            data = np.empty(length[0], np.uint8)
        _wait(self.comm.Ibcast(data, self.root))
        result: T = pickle.loads(data.data)
        return result

    def gather(self, value: T) -> list[T]:
        """Every rank's value on the root, and an empty list elsewhere."""
        if self.size == 1:
            return [value]
        data = _pack(value)
        lengths = self.sum(data.size * (np.arange(self.size) == self.rank))
        joined = np.empty(lengths.sum() if self.is_root else 0, np.uint8)
        target = (joined, lengths) if self.is_root else None
        _wait(self.comm.Igatherv(data, target, self.root))
        parts = np.split(joined, lengths.cumsum()[:-1]) if self.is_root else []
        return [pickle.loads(part.data) for part in parts]

    def exchange(self, value: T) -> list[T]:
        """Every rank's value, on every rank."""
        return self.broadcast(self.gather(value))

    def from_root(self, work: Callable[[], T]) -> T:
        """Call `work` on the root. On every rank, return its result or raise its UsageError."""
        outcome: T | UsageError | None = None
        if self.is_root:
            try:
                outcome = work()
            except UsageError as refusal:
                outcome = refusal
        shared = self.broadcast(outcome)
        if isinstance(shared, UsageError):
            raise shared
        return shared

    @contextmanager
    def together(self) -> Iterator[None]:
        """Raise Interrupted on all ranks after the block if it was interrupted on any.

        Ranks notice a request to stop at different moments. They vote at the end of the block, so
        that no rank is left waiting in the next collective operation. Blocks may be nested: if a
        rank leaves the outer block early, its vote pairs with the other ranks' next vote, whichever
        block that vote ends.
        """
        interrupted = False
        try:
            yield
        except Interrupted as stop:
            if stop.agreed_by == self.comm:
                raise
            interrupted = True
        if self.sum(np.array([int(interrupted)]))[0]:
            raise Interrupted(agreed_by=self.comm)


class Notices:
    """Empty messages that any rank can send to all others at any moment."""

    def __init__(self, ranks: Ranks, tag: int) -> None:
        self._ranks = ranks
        self._tag = tag
        self._senders: set[int] = set()

    def send(self) -> None:
        for rank in range(self._ranks.size):
            if rank != self._ranks.rank:
                self._ranks.comm.Isend(b"", rank, self._tag).Free()

    def senders(self) -> set[int]:
        """The other ranks whose notice has arrived so far."""
        status = MPI.Status()
        # A probe that finds nothing still makes MPI progress, so a second probe may succeed.
        while any(self._ranks.comm.Iprobe(MPI.ANY_SOURCE, self._tag, status) for _ in range(2)):
            self._ranks.comm.Recv(bytearray(), status.source, self._tag)
            self._senders.add(status.source)
        return self._senders


def library_version() -> str:
    return " ".join(MPI.Get_library_version().splitlines()[0].rstrip("\0").split())


def _pack(value: Any) -> Array:
    # Pickles travel only between the ranks of one job, never through a file.
    return np.frombuffer(pickle.dumps(value, pickle.HIGHEST_PROTOCOL), np.uint8)
