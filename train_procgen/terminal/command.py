"""Runs a command on every rank, and turns the way it ends into one message and an exit code."""

import sys
from collections.abc import Callable, Sequence
from typing import Any

from train_procgen.errors import EXIT_FAILED, EXIT_RESUME_ME, Interrupted, RunError, UsageError
from train_procgen.parallel.failure import end_job, join_job, leave_together, refuse
from train_procgen.parallel.ranks import Ranks
from train_procgen.terminal.flags import Flags

_EXIT_CTRL_C = 130


def run_command(
    flags: Flags, work: Callable[[dict[str, Any], Ranks], object], argv: Sequence[str] | None
) -> None:
    arguments = sys.argv[1:] if argv is None else argv
    try:
        world = join_job()
        if "--help" in arguments or "-h" in arguments:
            if world.is_root:
                flags.print_help()
            return
        work(flags.read(arguments), world)
    except UsageError as error:
        refuse(f"error: {error}" if error.args else "")
    except RunError as error:
        where = f" on rank {Ranks().rank}" if Ranks().size > 1 else ""
        end_job(f"error{where}: {error}", EXIT_FAILED)
    except Interrupted:
        leave_together(EXIT_RESUME_ME)
    except KeyboardInterrupt:
        end_job("interrupted", _EXIT_CTRL_C)
