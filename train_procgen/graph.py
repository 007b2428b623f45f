"""Draw learning curves, a panel per game, and tabulate and compare the final scores."""

from collections.abc import Sequence

from train_procgen.analysis.options import GraphConfig, OutputConfig, ReadingConfig
from train_procgen.cli.command import run_command
from train_procgen.cli.flags import Flags
from train_procgen.cli.graph import graph

__all__ = ["main"]


def main(argv: Sequence[str] | None = None) -> None:
    flags = Flags("graph", f"{__doc__} With no PATH, show OpenAI's results.")
    flags.add_paths("[PATH ...]", "a run folder, a folder of runs, a log file or evaluate's JSON")
    for group in (GraphConfig, OutputConfig, ReadingConfig):
        flags.add_group(group)
    run_command(flags, lambda given, world: world.from_root(lambda: graph(given)), argv)


if __name__ == "__main__":
    main()
