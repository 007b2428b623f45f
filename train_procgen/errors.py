"""The ways in which a job ends early, each with the exit code that the commands give it."""

EXIT_FAILED = 1
EXIT_REFUSED = 2
EXIT_RESUME_ME = 75  # EX_TEMPFAIL of sysexits.h


class UsageError(ValueError):
    """Bad input: a flag, an argument or a file. The message names the cause."""


class DamagedCheckpointError(UsageError):
    """A checkpoint is cut off or fails its checksum, so an older one should be tried."""


class RunError(RuntimeError):
    """A failure whose message says all there is to say, such as a full disk."""


class Interrupted(Exception):  # noqa: N818
    """A signal or the timer asked the job to stop."""
