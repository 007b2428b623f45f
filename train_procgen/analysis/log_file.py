"""What a log holds, whatever its format, and which measurements follow from a run's logs."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import pandas
from pandas import DataFrame

from train_procgen.analysis.csv_file import find
from train_procgen.analysis.frame import COLUMN, ROLLOUTS, TEST, TRAIN, VALIDATION, make_rows
from train_procgen.analysis.options import SCORE_UPDATES
from train_procgen.arrays import Array

GLOBAL_STEPS, UPDATES = "global_timesteps", "nupdates"
_VALIDATION_TRAIN, _VALIDATION_STD = "eval_train_eprewmean", "eval_eprewstd"
_PAPERS_UPDATE = 64 * 256  # steps


@dataclass(frozen=True)
class Columns:
    """The columns to read. Of several names for one thing, the first that a file has is used."""

    train: Sequence[str] = ("eprewmean",)
    test: Sequence[str] = ("eval_eprewmean",)
    steps: Sequence[str] = (GLOBAL_STEPS, "total_timesteps")
    steps_per_row: int | None = None
    extra: str | None = None  # one more column of numbers
    everything: bool = False  # whether to read all other columns too, which may hold text

    def numeric(self, header: Sequence[str]) -> list[str]:
        """Those columns of `header` that are read as numbers."""
        single = [
            [name] for name in (UPDATES, _VALIDATION_TRAIN, _VALIDATION_STD, self.extra) if name
        ]
        found = [find(header, names) for names in (self.steps, self.train, self.test, *single)]
        return list(dict.fromkeys(filter(None, found)))


class Labels(NamedTuple):
    """What a file says about some of its rows. Whatever it does not say is empty."""

    method: str = ""
    game: str = ""
    seed: str = ""
    split: str = ""


@dataclass(frozen=True)
class Log:
    """A log's table in order of steps, under the file's own column names."""

    table: DataFrame
    steps: Array
    header: Sequence[str]  # all columns, including those that were not read
    train: str | None  # the column of training returns
    test: str | None  # the column of test returns
    counts_all_learners: bool
    labels: Labels

    def over_learners(self, learners: int) -> "Log":
        """The same log with its steps counted over all learners."""
        return self if self.counts_all_learners else replace(self, steps=self.steps * learners)

    def values(self, column: str | None) -> Array:
        """A column's numbers, which are nan where it has none or if there is no such column."""
        name = column and find(self.table.columns.tolist(), [column])
        return np.asarray(self.table[name]) if name else np.full(len(self.steps), np.nan)

    def has_values(self, column: str | None) -> bool:
        return not np.isnan(self.values(column)).all()


def rows_of_logs(logs: Mapping[str, Log], column: str | None, prefer_test: bool) -> DataFrame:
    """The rows of a run's logs, which are given by split. Each return gets its source.

    `column` is one more to take. With `prefer_test`, a test log's column of test returns is used
    even if that log has a column of training returns.
    """
    found = {(ROLLOUTS, split): (log, log.train) for split, log in logs.items()}
    test_log, main = logs.get(TEST), logs.get(TRAIN) or logs[TEST]
    if test_log and (prefer_test or not test_log.train) and test_log.has_values(test_log.test):
        found[ROLLOUTS, TEST] = test_log, test_log.test
    found |= {(COLUMN, split): (log, column) for split, log in logs.items()}
    found[VALIDATION, TRAIN] = main, _VALIDATION_TRAIN
    found = {key: (log, name) for key, (log, name) in found.items() if log.has_values(name)}
    if main.test != main.train and main.has_values(main.test):
        # `learn` and other programs measure this column as they do eprewmean. `train` does not.
        is_validation = main.has_values(_VALIDATION_TRAIN) or main.has_values(_VALIDATION_STD)
        found.setdefault((VALIDATION if is_validation else ROLLOUTS, TEST), (main, main.test))

    curves = [
        make_rows(log.steps, _updates(log, logs), log.values(name), split=split, source=source)
        for (source, split), (log, name) in found.items()
    ]
    return pandas.concat(curves or [make_rows([], [], [], split=TRAIN, source=ROLLOUTS)])


def _updates(log: Log, logs: Mapping[str, Log]) -> Array:
    """Each row's update. Unless all of a run's logs count updates, a span of steps stands for one.

    A score then covers ten rows or a tenth of the run, whichever is more, but no more steps than
    ten of the paper's updates. So neither a row per episode nor a row per million steps misleads.
    """
    if all(each.has_values(UPDATES) or not len(each.steps) for each in logs.values()):
        return log.values(UPDATES)
    steps = max((each.steps for each in logs.values()), key=len)
    row = float(np.median(np.diff(steps, prepend=0)))
    span = np.clip(max(row, steps[-1] / 10 / SCORE_UPDATES), 1, _PAPERS_UPDATE)
    return log.steps / float(span)
