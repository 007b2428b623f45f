"""Check that this installation computes correctly on every rank's device, and how fast."""

from collections.abc import Sequence

from train_procgen.cli.check import run_check
from train_procgen.cli.command import run_command
from train_procgen.cli.flags import Flags
from train_procgen.settings.training import ComputeConfig

__all__ = ["main"]


def main(argv: Sequence[str] | None = None) -> None:
    flags = Flags("check", f"{__doc__} Run it alone or under mpiexec. A mismatch exits with 1.")
    flags.add_group(ComputeConfig)
    run_command(flags, run_check, argv)


if __name__ == "__main__":
    main()
