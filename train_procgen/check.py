"""Check that this installation computes correctly on every rank's device, and how fast."""

from collections.abc import Sequence
from typing import Any

from train_procgen.cli.command import run_command
from train_procgen.cli.flags import Flags
from train_procgen.runtime.ranks import Ranks
from train_procgen.settings.training import ComputeConfig
from train_procgen.training.self_check import check

__all__ = ["main"]


def _check(given: dict[str, Any], world: Ranks) -> None:
    check(ComputeConfig.pick(given), world)


def main(argv: Sequence[str] | None = None) -> None:
    flags = Flags(
        "check", f"{__doc__} Run it alone or under mpiexec. It exits with 1 on a mismatch."
    )
    flags.add_group(ComputeConfig)
    run_command(flags, _check, argv)


if __name__ == "__main__":
    main()
