"""The ways in which a job ends early, each with the exit code that the commands give it."""

import re
from collections.abc import Mapping

EXIT_FAILED = 1
EXIT_REFUSED = 2
EXIT_RESUME_ME = 75  # EX_TEMPFAIL of sysexits.h


class UsageError(ValueError):
    """Bad input: a flag, an argument or a file. The message names the cause."""

    def without_dashes(self, renamed: Mapping[str, str] | None = None) -> str:
        """The message for a Python call or a file, where a flag is a plain name."""
        return re.sub(r"(?<![\w/-])--(\w+)", lambda m: (renamed or {}).get(m[1], m[1]), str(self))


class DamagedCheckpointError(UsageError):
    """A checkpoint is cut off or fails its checksum, so an older one should be tried."""


class ArgumentError(UsageError, TypeError):
    """An unknown or missing argument. Python's own error for that is a TypeError."""


class RunError(RuntimeError):
    """A failure that needs no traceback because its message explains it, such as a full disk."""


class Interrupted(Exception):  # noqa: N818
    """A signal or the time limit asked the job to stop.

    `agreed_by` is the MPI communicator whose ranks are all known to be raising it.
    """

    def __init__(self, agreed_by: object = None) -> None:
        super().__init__()
        self.agreed_by = agreed_by
