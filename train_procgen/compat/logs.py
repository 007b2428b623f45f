"""`read_logs`: what the graph command reads, as a table for one's own analysis."""

from collections.abc import Sequence
from typing import Any

import pandas

from train_procgen.analysis import reading
from train_procgen.analysis.options import ReadingConfig
from train_procgen.cli.arguments import PathLike, public, require_path
from train_procgen.errors import UsageError


@public(ReadingConfig.names(), ReadingConfig().as_dict())
def read_logs(paths: PathLike | Sequence[PathLike], **options: Any) -> pandas.DataFrame:
    """Read the logs of the runs at `paths`, which are found and grouped as by the graph command.

    There is a row for each row of each log. Its columns are "group", "game", "seed", "run", "split"
    ("train", or "test" for the test workers' log) and "steps" over all learners, and then the logs'
    own. The options are graph's flags for reading logs.
    """
    several: Sequence[Any] = paths if isinstance(paths, list | tuple) else [paths]
    for path in several:
        require_path("paths", path)
    if not several:
        raise UsageError("paths is empty: give a run folder, a folder of them or a CSV log")
    return reading.read_logs(several, ReadingConfig(**options))
