"""The one DataFrame of measurements. It has a row for each return that a run measured.

A reader gives these columns for each of its runs:

    value      the return
    steps      when it was measured, in steps over all learners
    updates    the same moment, in updates
    split      the levels that it was measured on: TRAIN, TEST, UNSEEN, OVERLAP, OTHER or REPLAYED
    source     how it was measured: ROLLOUTS, VALIDATION, EVALUATIONS or COLUMN
    evaluation the name of a stored evaluation; empty for any other row
    protocol   how a stored evaluation was `Played`; None for any other row
    part       the one game that it is of, if a stored evaluation played several; otherwise empty
    capped     how many of its episodes were cut off
    averaged   whether it is a score already, which is neither smoothed nor averaged again
    on_curve   whether it is one of several points that together make a learning curve

groups.py then adds the columns that are the same in all rows of a run:

    group, game, run, seed     which run it is. A group holds the seeds of one experiment
    method                     the label that the user gave the run, if any
    scoring_game, scoring_mode   what its returns are normalized by
    num_levels, has_gap        how many levels it trained on, and whether training kept to them
    set_by_game                the settings in which its group's games differ, in words
    published                  whether it is one of OpenAI's runs
    trained_steps, finished    for a run folder, how far it has trained, and whether that is its end
    has_test                   whether its weights are known to have left some levels unseen

ranges.py adds range_low and range_high, the returns that normalize to 0 and 1.

Rows are in order of group, game and run, and the rows of a curve are in order of steps.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike
from pandas import DataFrame

from train_procgen.settings.identity import Identity

TRAIN, TEST, GAP = "train", "test", "gap"
UNSEEN = "unseen"  # the test levels whose layouts are new
OVERLAP = "overlap"  # not a return, but the share of test episodes whose layout is not new
OTHER = "other"  # levels that are not the training levels, but may have been trained on
REPLAYED = "replayed"  # the training levels as level replay chooses them, which biases the return

ROLLOUTS = "the episodes of training"
VALIDATION = "evaluation while training"
EVALUATIONS = "stored evaluations"
COLUMN = "a column of the logs"
REPORTED = "reported scores"

RUN = ["group", "game", "run"]  # together these columns tell one run from all others
ABOUT_RUN = [
    *(*RUN, "seed", "method", "scoring_game", "scoring_mode"),
    *("num_levels", "has_gap", "set_by_game", "published", "trained_steps", "finished"),
    *("range_low", "range_high"),
]


@dataclass(frozen=True, eq=False, kw_only=True)
class Description(Identity):
    """What a reader knows about a run. Runs with the same kind, label and setup are one group.

    Another program's run is labelled by its path, without its game and seed. It is "named" if its
    file or --group names its method.
    """

    name: str
    kind: Literal["own", "other", "published", "named"]
    defaults: dict[str, Any] = field(default_factory=dict)  # its settings if the user chose none
    logs: Mapping[str, Any] = field(default_factory=dict)  # the `Log` of each split
    trained_steps: int | None = None  # only a run folder tells these three
    finished: bool = False
    has_test: bool = True
    __eq__, __hash__ = object.__eq__, object.__hash__  # each run is itself, and no other

    @property
    def method(self) -> str | None:
        """The label that the user gave the run."""
        return self.label if self.kind in ("own", "named") else None


Runs = dict[Description, DataFrame]  # what a reader returns: the rows of each run


def make_rows(
    steps: ArrayLike,
    updates: ArrayLike,
    values: ArrayLike,
    *,
    split: ArrayLike,
    source: str,
    evaluation: str = "",
    protocol: Any = None,
    part: ArrayLike = "",
    capped: ArrayLike = 0,
    averaged: bool = False,
    on_curve: bool = True,
) -> DataFrame:
    """Make the rows of returns that were all measured in one way, leaving out any that is nan."""
    numbers = np.array([steps, updates, values], float)
    how = {"split": split, "source": source, "evaluation": evaluation, "protocol": protocol}
    flags = {"part": part, "capped": capped, "averaged": averaged, "on_curve": on_curve}
    rows = DataFrame(dict(zip(("steps", "updates", "value"), numbers, strict=True)) | how | flags)
    return rows[~np.isnan(numbers[2])]


def by(rows: DataFrame, columns: str | list[str]) -> dict[Any, DataFrame]:
    """Split the rows by their values in `columns`, and keep their order."""
    return dict(iter(rows.groupby(columns, sort=False)))


def select(rows: DataFrame, source: str, split: str) -> DataFrame:
    return rows[(rows.source == source) & (rows.split == split)]


def runs_without(rows: DataFrame, some: DataFrame) -> list[str]:
    """The names of the runs that have `rows`, but none among `some`."""
    present = set(some.run.unique())
    return [name for name in rows.run.unique() if name not in present]


def until(runs: Runs, steps: float) -> Runs:
    """Cut the runs at `steps`, and leave out those that measured nothing until then."""
    cut = {run: rows[rows.steps <= steps] for run, rows in runs.items()}
    return {run: rows for run, rows in cut.items() if len(rows)}


def name_runs(names: Sequence[str]) -> str:
    """Name some runs in a message."""
    return " and ".join(names) if len(names) < 3 else f"{names[0]} and {len(names) - 1} other runs"


def listed(words: Iterable[str]) -> str:
    """List words as a sentence does, each once."""
    *first, last = dict.fromkeys(words)
    return f"{', '.join(first)} and {last}" if first else last
