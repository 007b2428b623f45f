"""Turns signals and the time limit into a request that every rank notices within moments."""

import signal
import threading
import time
from collections.abc import Callable
from types import FrameType
from typing import Any

from train_procgen.errors import EXIT_RESUME_ME, Interrupted
from train_procgen.runtime.failure import end_job
from train_procgen.runtime.ranks import Notices, Ranks

_STOP_TAG = 30002
Poll = Callable[[], None]  # long work calls this often; it raises Interrupted to stop the work


def never() -> None:
    """The `poll` of work that cannot be interrupted."""


def handle_signals(handler: Callable[[int, FrameType | None], None]) -> dict[int, Any]:
    """Handle the signals that ask a job to stop, and return their former handlers.

    SIGHUP stays ignored if it is, as under nohup.
    """
    if threading.current_thread() is not threading.main_thread():  # only it may set handlers
        return {}
    numbers = [signal.SIGTERM, signal.SIGINT, signal.SIGUSR1]
    numbers += [] if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN else [signal.SIGHUP]
    return {number: signal.signal(number, handler) for number in numbers}


class StopRequest:
    """Between `take_signals` and `release`, a signal or the time limit asks the run to stop.

    `--max_hours` counts from the time `since`.
    """

    def __init__(self, world: Ranks, since: float) -> None:
        self.reason: str | None = None
        self._notices = Notices(world, _STOP_TAG)
        self._since, self._deadline = since, float("inf")
        self._is_training = False
        self._former_handlers: dict[int, Any] = {}

    def take_signals(self) -> None:
        self._former_handlers = handle_signals(self._on_signal)

    def release(self) -> None:
        """Give the signals back. From now on, `poll` never interrupts."""
        self._is_training = False
        for number, handler in self._former_handlers.items():
            signal.signal(number, handler or signal.SIG_DFL)

    def start_training(self, max_hours: float | None) -> None:
        """From now on there is work to save, so a signal no longer ends the job on the spot."""
        self._is_training = True
        if max_hours is not None:
            self._deadline = self._since + max_hours * 3600

    def poll(self) -> None:
        """Raise Interrupted if any rank has been asked to stop its training."""
        if not self._is_training:
            return
        if time.time() > self._deadline:
            self._request("--max_hours")
        if self._notices.senders():
            self.reason = self.reason or "a request to another rank"
        if self.reason:
            raise Interrupted

    def _request(self, reason: str) -> None:
        if self.reason is None:
            self.reason = reason
            self._notices.send()

    def _on_signal(self, number: int, _frame: FrameType | None) -> None:
        name = signal.Signals(number).name
        if self._is_training:
            self._request(name)
        elif self.reason is None:
            self.reason = name
            end_job(f"stopped by {name} before training began; nothing was lost", EXIT_RESUME_ME)
