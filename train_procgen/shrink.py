"""Copy finished runs with their settings, logs, scores and final weights, and little else."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rich.filesize import decimal

from train_procgen.cli.command import run_command
from train_procgen.cli.flags import Flags
from train_procgen.cli.screen import say
from train_procgen.errors import UsageError
from train_procgen.settings.kinds import Location
from train_procgen.settings.options import Options, option
from train_procgen.storage.shrinking import shrink


@dataclass(frozen=True, kw_only=True)
class ShrinkConfig(Options):
    """Where the copy goes."""

    output: str | None = option(None, Location(), "the folder to make, which must not exist yet")


def run_shrink(given: dict[str, Any]) -> None:
    output = ShrinkConfig.pick(given).output
    if len(given["paths"]) != 1 or not output:
        raise UsageError("give one run folder or one folder of runs, and --output for its copy")
    source, copy = Path(given["paths"][0]).expanduser(), Path(output)
    runs = shrink(source, copy)
    size = sum(path.stat().st_size for path in copy.rglob("*") if path.is_file())
    say(f"copied {runs} run(s) to {copy}, in {decimal(size)}. {source} is unchanged")


def main(argv: Sequence[str] | None = None) -> None:
    flags = Flags("shrink", f"{__doc__} The originals are not changed.")
    flags.add_paths("FOLDER --output COPY", "a run folder, or a folder of runs")
    flags.add_group(ShrinkConfig)
    run_command(flags, lambda given, world: world.from_root(lambda: run_shrink(given)), argv)


if __name__ == "__main__":
    main()
