"""Lends the C kernel the threads that have no micro-batch, to share a forward pass's frames.

A frame's result in the kernel does not depend on the other frames, so the threads change no number.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor, wait
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from train_procgen.arrays import Array

_FEWEST_FRAMES = 8  # per thread. With fewer, the threads would mostly wait for Python's lock
_LENT: ContextVar[SpareThreads | None] = ContextVar("spare_threads", default=None)


@dataclass
class SpareThreads:
    """The threads of one graph. Whoever runs the graph sets `count` before each call."""

    pool: Executor
    count: int = 1  # including the thread that runs the graph

    @contextmanager
    def lent(self) -> Iterator[None]:
        """The kernel's operations that are traced in this block will use these threads."""
        token = _LENT.set(self)
        try:
            yield
        finally:
            _LENT.reset(token)

    def shares_of(self, frames: int) -> list[slice]:
        count = max(1, min(self.count, frames // _FEWEST_FRAMES))
        return [slice(*ends) for ends in pairwise(frames * n // count for n in range(count + 1))]

    def concatenate(self, tasks: Sequence[Callable[[], Array]]) -> Array:
        """Run the tasks at once. The caller runs the first, and any that no thread has started."""
        others = [(task, self.pool.submit(task)) for task in tasks[1:]]
        try:
            results = [tasks[0]()]
            results += [task() if future.cancel() else future.result() for task, future in others]
        finally:  # after an error, no task may go on using the caller's buffers
            wait([future for _, future in others if not future.cancel()])
        return np.concatenate(results)


def lent_threads() -> SpareThreads | None:
    """The threads of the graph that is being traced, if it has been lent any."""
    return _LENT.get()
