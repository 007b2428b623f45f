"""Train and evaluate methods x games x seeds from one TOML file. Run it again to go on."""

from collections.abc import Sequence
from typing import Any

from train_procgen.cli.command import run_command
from train_procgen.cli.flags import Flags
from train_procgen.errors import UsageError
from train_procgen.runtime.ranks import Ranks
from train_procgen.sweeps.command import SweepConfig, sweep

__all__ = ["main"]


def _sweep(given: dict[str, Any], world: Ranks) -> None:
    if len(given["paths"]) != 1:
        raise UsageError("give one sweep file (see docs/sweeps.md)")
    if world.size > 1:
        raise UsageError("a sweep starts mpiexec itself: run it alone, with ranks = N in its file")
    sweep(given["paths"][0], SweepConfig.pick(given))


def main(argv: Sequence[str] | None = None) -> None:
    codes = "Exit codes: 0 all done, 1 some runs failed, 2 bad input, 75 stopped and saved."
    flags = Flags("sweep", f"{__doc__} {codes}")
    flags.add_paths("FILE", "the sweep's TOML file")
    flags.add_group(SweepConfig)
    run_command(flags, _sweep, argv)


if __name__ == "__main__":
    main()
