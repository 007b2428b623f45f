"""Measures how an update's time divides into phases, for the log's `time/*` columns."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

PHASES = (
    *("games", "acting", "gradient", "allreduce", "optimizer"),
    *("evaluation", "logging", "saving"),
)


class Stopwatch:
    def __init__(self) -> None:
        self._seconds = dict.fromkeys(PHASES, 0.0)
        self._phase: str | None = None
        self._since = 0.0

    @contextmanager
    def timing(self, phase: str) -> Iterator[None]:
        """Charge the block to `phase`, except for the parts that an inner block claims."""
        outer = self._switch(phase)
        try:
            yield
        finally:
            self._switch(outer)

    def _switch(self, phase: str | None) -> str | None:
        now, previous = time.perf_counter(), self._phase
        if previous:
            self._seconds[previous] += now - self._since
        self._phase, self._since = phase, now
        return previous

    def lap(self) -> dict[str, float]:
        """The seconds of each phase since the last lap, as log columns."""
        seconds, self._seconds = self._seconds, dict.fromkeys(PHASES, 0.0)
        return {f"time/{phase}": round(value, 6) for phase, value in seconds.items()}
