"""Copy finished runs with their settings, logs, scores and final weights, and little else."""

from collections.abc import Sequence

from train_procgen.cli.command import run_command
from train_procgen.cli.flags import Flags
from train_procgen.cli.shrink import ShrinkConfig, run_shrink

__all__ = ["main"]


def main(argv: Sequence[str] | None = None) -> None:
    flags = Flags("shrink", f"{__doc__} The originals are not changed.")
    flags.add_paths("FOLDER --output COPY", "a run folder, or a folder of runs")
    flags.add_group(ShrinkConfig)
    run_command(flags, lambda given, world: world.from_root(lambda: run_shrink(given)), argv)


if __name__ == "__main__":
    main()
