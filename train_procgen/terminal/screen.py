"""Text and progress bars that work on a terminal, under mpiexec and in a pipe."""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn
from rich.table import Table

from train_procgen.parallel.launcher import terminal_width


def console() -> Console:
    """Markup is off, so that a path with brackets in it stays as it is."""
    width = terminal_width()
    return Console(
        force_terminal=bool(width), width=width or 1000, markup=False, highlight=False, emoji=False
    )


def say(message: str) -> None:
    """Warnings go to standard error. Under mpiexec nothing is line-buffered, hence the flush."""
    print(message, file=sys.stderr if message.startswith("warning") else sys.stdout, flush=True)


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
