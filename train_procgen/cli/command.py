"""Runs a command on every rank, and turns the way it ends into one message and an exit code."""

import signal
import sys
import warnings
from collections.abc import Callable, Sequence
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path
from typing import IO, Any, NoReturn, cast

from train_procgen.cli.flags import Flags
from train_procgen.cli.screen import SafeStream, show_messages
from train_procgen.errors import EXIT_FAILED, EXIT_RESUME_ME, Interrupted, RunError, UsageError
from train_procgen.runtime.failure import end_job, join_job, leave_together, refuse
from train_procgen.runtime.ranks import Ranks
from train_procgen.runtime.stopping import handle_signals

Work = Callable[[dict[str, Any], Ranks], object]


def run_command(flags: Flags, work: Work, argv: Sequence[str] | None) -> None:
    """Call `work` with the flags that were typed and with all ranks."""
    out, err = cast(list[IO[str]], [SafeStream(sys.stdout), SafeStream(sys.stderr, 2)])
    warnings.formatwarning = _format_warning
    show_messages()
    with redirect_stdout(out), redirect_stderr(err):  # a user's own prints are then safe too
        try:
            _run(flags, work, sys.argv[1:] if argv is None else argv)
        finally:
            out.flush()


def _run(flags: Flags, work: Work, arguments: Sequence[str]) -> None:
    where = f" on rank {Ranks().rank}" if Ranks().size > 1 else ""
    try:
        handle_signals(_unwind)
        world = join_job()
        flags.add_users_options(arguments)
        if "--help" not in arguments and "-h" not in arguments:
            work(flags.read(arguments), world)
        elif world.is_root:
            flags.print_help()
    except UsageError as error:
        refuse(f"error: {error}" if error.args else "")
    except RunError as error:
        end_job(f"error{where}: {error}", EXIT_FAILED)
    except Interrupted:
        leave_together(EXIT_RESUME_ME)
    except KeyboardInterrupt as interrupt:
        number = interrupt.args[0] if interrupt.args else signal.SIGINT
        end_job(f"stopped by {signal.Signals(number).name}", 128 + number)
    except Exception as error:
        if not isinstance(error, MemoryError) and type(error).__name__ != "ResourceExhaustedError":
            raise
        advice = "Use fewer environments, a smaller network or a smaller --microbatch_size"
        message = f"error{where}: there is not enough memory. {advice}\n{error}"
        end_job(message.strip(), EXIT_FAILED)


def _format_warning(
    message: Warning | str, category: type[Warning], filename: str, lineno: int, line: object = None
) -> str:
    """Leave out the place of a warning that this package raises, as it tells the user nothing."""
    is_in_package = category is UserWarning and "train_procgen" in Path(filename).parts
    place = "" if is_in_package else f"{filename}:{lineno}: {category.__name__}: "
    return f"warning: {place}{message}\n"


def _unwind(number: int, _frame: object) -> NoReturn:
    """End by an exception, so that unfinished files are removed on the way out."""
    raise KeyboardInterrupt(number)
