"""The shrink command's options, and what it prints."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rich.filesize import decimal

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
