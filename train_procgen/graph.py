"""Draw learning curves, a panel per game, and tabulate the final scores."""

from collections.abc import Sequence

from train_procgen.results.options import ForeignConfig, GraphConfig
from train_procgen.results.report import graph
from train_procgen.terminal.command import run_command
from train_procgen.terminal.flags import Flags

__all__ = ["main"]


def main(argv: Sequence[str] | None = None) -> None:
    flags = Flags("graph", f"{__doc__} With no PATH, it shows OpenAI's results.")
    flags.add_paths("[PATH ...]", "a run folder, a folder of them, or a CSV log")
    flags.add_group(GraphConfig)
    flags.add_group(ForeignConfig)
    run_command(flags, lambda given, world: world.from_root(lambda: graph(given)), argv)


if __name__ == "__main__":
    main()
