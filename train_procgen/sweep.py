"""Train and evaluate methods x games x seeds from one TOML file. Run it again to continue."""

from collections.abc import Sequence

from train_procgen.cli.command import run_command
from train_procgen.cli.flags import Flags
from train_procgen.cli.sweep import SweepConfig, run_sweep

__all__ = ["main"]


def main(argv: Sequence[str] | None = None) -> None:
    codes = "Exit codes: 0 all done, 1 some runs failed, 2 bad input, 75 stopped and saved."
    flags = Flags("sweep", f"{__doc__} {codes}")
    flags.add_paths("FILE", "the sweep's TOML file")
    flags.add_group(SweepConfig)
    run_command(flags, run_sweep, argv)


if __name__ == "__main__":
    main()
