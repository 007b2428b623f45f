"""Text and progress bars that work on a terminal, under mpiexec and in a pipe.

Printing never fails: a run must outlive a closed terminal or pipe.
"""

import logging
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import IO, Any, cast

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn
from rich.table import Table

from train_procgen.runtime.launcher import launcher_output_is_closed, terminal_width


class SafeStream:
    """A text stream that discards what cannot be written, and escapes what cannot be encoded."""

    def __init__(self, stream: Any, descriptor: int = 1) -> None:
        self._stream, self._descriptor = stream, descriptor

    def write(self, text: str) -> int:
        # mpiexec ends the whole job if it cannot pass a rank's output on.
        if not launcher_output_is_closed(self._descriptor):
            encoding = getattr(self._stream, "encoding", None) or "utf-8"
            self._attempt("write", text.encode(encoding, "backslashreplace").decode(encoding))
        return len(text)

    def flush(self) -> None:
        self._attempt("flush")

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def _attempt(self, method: str, *arguments: str) -> None:
        try:
            if self._stream is not None:  # it is None if the process began without this output
                getattr(self._stream, method)(*arguments)
        except OSError:
            with suppress(OSError), open(os.devnull, "w") as nowhere:
                os.dup2(nowhere.fileno(), self._stream.fileno())  # Python flushes again at exit


def console() -> Console:
    """Make a console for rich. Markup is off, so that a path with brackets stays as it is."""
    width, file = terminal_width(), cast(IO[str], SafeStream(sys.stdout))
    return Console(
        file=file,
        force_terminal=bool(width),
        width=width or 1000,
        markup=False,
        highlight=False,
        emoji=False,
    )


def say(text: str) -> None:
    """Print a command's result, or part of it."""
    print(text, file=SafeStream(sys.stdout), flush=True)  # under mpiexec, nothing is line-buffered


class _MessageHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        is_warning = record.levelno >= logging.WARNING
        stream = SafeStream(sys.stderr, 2) if is_warning else SafeStream(sys.stdout)
        stream.write(f"{'warning: ' if is_warning else ''}{record.getMessage()}\n")
        stream.flush()  # under mpiexec, nothing is line-buffered


def show_messages() -> None:
    """Print the package's log: information on standard output, and warnings on standard error.

    A program that has given the logger "train_procgen" its own handler or level keeps them.
    """
    logger = logging.getLogger("train_procgen")
    if not logger.handlers:
        logger.addHandler(_MessageHandler())
        logger.propagate = False
    logger.setLevel(logger.level or logging.INFO)


def show_table(header: Sequence[str], rows: Sequence[Sequence[str]], text_columns: int) -> None:
    """The first `text_columns` are aligned left, and the numbers after them right."""
    table = Table(box=None, pad_edge=False)
    for index, name in enumerate(header):
        if index < text_columns:
            table.add_column(name, overflow="fold")
        else:
            table.add_column(name, justify="right", no_wrap=True)
    for row in rows:
        table.add_row(*row)
    console().print(table)


@contextmanager
def progress_bar(
    title: str, total: int | None, done: int = 0, *, keep: bool = False
) -> Iterator[Callable[[int, str], None]]:
    """Yield a function of how much is done and a remark. Without a terminal nothing is shown."""
    screen = console()
    columns = (
        TextColumn("{task.description}", markup=False),
        BarColumn(bar_width=None),
        MofNCompleteColumn(),
        TextColumn("{task.fields[remark]}", markup=False),
    )
    bar = Progress(*columns, console=screen, transient=not keep, refresh_per_second=2)
    task = bar.add_task(title, total=total, completed=done, remark="")
    if screen.is_terminal:
        bar.start()
        screen.show_cursor()  # a job that is aborted could not bring it back
    try:
        yield lambda count, remark: bar.update(task, completed=count, remark=remark)
    finally:
        if screen.is_terminal:
            bar.stop()


def duration(seconds: float) -> str:
    minutes, whole_seconds = divmod(round(seconds), 60)
    return f"{minutes // 60:,}:{minutes % 60:02}:{whole_seconds:02}"
