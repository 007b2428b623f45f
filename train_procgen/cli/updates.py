"""Shows a run's progress: a bar, or a line per update."""

import logging
import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from train_procgen.cli.screen import console, duration, progress_bar
from train_procgen.settings.spec import LEARNER, TEST_WORKER, RunSpec
from train_procgen.training.loop import Rows

log = logging.getLogger(__name__)


class UpdateDisplay:
    """Moves the progress bar on a terminal, and prints lines elsewhere."""

    def __init__(self, spec: RunSpec, done: int, advance: Callable[[int, str], None]) -> None:
        self._spec, self._first, self._advance = spec, done, advance
        self._start, self._on_terminal = time.monotonic(), console().is_terminal
        self._phase_shown_at = -math.inf

    def show_update(self, rows: Rows) -> None:
        row, spec = rows[LEARNER], self._spec
        update = int(row["misc/nupdates"])
        pace = (time.monotonic() - self._start) / (update - self._first)
        returns = {
            "return": row["eprewmean"],
            "test": rows.get(TEST_WORKER, {}).get("eprewmean"),
            "eval": row.get("eval_eprewmean"),
        }
        parts = [f"{name} {value:.2f}" for name, value in returns.items() if value is not None]
        parts.append(f"{spec.global_batch / pace:,.0f} steps/s")
        parts.append(f"{duration(pace * (spec.updates - update))} left")
        self._phase_shown_at = -math.inf
        if self._on_terminal:
            self._advance(update, "  ".join(parts))
        else:
            steps = f"steps {row['misc/global_timesteps']:,.0f}"
            log.info("  ".join([f"update {update}/{spec.updates}", steps, *parts]))

    def show_phase(self, update: int, done: int, total: int) -> None:
        """Show how far an algorithm's extra phase is: in a file or pipe, once a minute."""
        text = f"auxiliary phase {done:,}/{total:,}"
        if self._on_terminal:
            self._advance(update, text)
        elif time.monotonic() - self._phase_shown_at > 60:
            self._phase_shown_at = time.monotonic()
            log.info(f"{text} after update {update}")


@contextmanager
def showing_updates(spec: RunSpec, done: int) -> Iterator[UpdateDisplay]:
    with progress_bar("update", spec.updates, done, keep=True) as advance:
        yield UpdateDisplay(spec, done, advance)
