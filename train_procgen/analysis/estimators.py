"""Chooses which of the ways of measuring a return gives a group's curves and scores.

They differ: `eprewmean` averages the last 100 episodes of weights that were still changing, and an
evaluation plays fixed weights on planned levels. So a gap only ever subtracts two of one kind.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import reduce

import numpy as np

from train_procgen.analysis.foreign import some_of
from train_procgen.analysis.groups import Group
from train_procgen.analysis.series import (
    COLUMN,
    EVALUATIONS,
    PAIRED,
    ROLLOUTS,
    TEST,
    TRAIN,
    VALIDATION,
    Run,
)
from train_procgen.errors import UsageError
from train_procgen.storage.lookup import Report


def _measured_by(group: Group, train: str, test: str) -> Group:
    def choose(run: Run) -> Run:
        keys = {TRAIN: (train, TRAIN), TEST: (test, TEST), PAIRED: (test, TRAIN)}
        series = {split: run.measured[key] for split, key in keys.items() if key in run.measured}
        return replace(run, series=series, is_averaged=run.is_averaged or train == EVALUATIONS)

    chosen = group.changed(choose)
    runs = {g: [r for r in its if r.series.keys() - {PAIRED}] for g, its in chosen.runs.items()}
    source = train if train == test else f"{train}, and for test and gap {test}"
    return replace(chosen, runs={game: its for game, its in runs.items() if its}, source=source)


def _lacking(group: Group, *key: str) -> list[str]:
    return [run.name for run in group.all_runs if key not in run.measured]


def from_logs(group: Group, report: Report) -> Group:
    """The test workers' returns if there are any, or else the evaluations while training.

    Level replay biases the learners' own returns, so there those evaluations come first.
    """
    count, is_replayed = len(group.all_runs), group.all_runs[0].setup.get("curriculum") == "plr"
    has_validation = len(_lacking(group, VALIDATION, TEST)) < count
    has_test_logs = len(_lacking(group, ROLLOUTS, TEST)) < count
    unvalidated = _lacking(group, VALIDATION, TRAIN)
    if not unvalidated and (is_replayed or (has_validation and not has_test_logs)):
        return _measured_by(group, VALIDATION, VALIDATION if has_validation else ROLLOUTS)
    if is_replayed:
        report(f"warning: level replay biases the training returns of {group.label}")
    return _measured_by(
        group, ROLLOUTS, VALIDATION if has_validation and not has_test_logs else ROLLOUTS
    )


def from_column(groups: Sequence[Group], column: str, report: Report) -> list[Group]:
    found = [_measured_by(group, COLUMN, COLUMN) for group in groups if not group.published]
    drawn = {run.name for group in found for run in group.all_runs}
    if not drawn:
        raise UsageError(f"--column {column} is not allowed: no log has a value of it")
    ours = (run for group in groups if not group.published for run in group.all_runs)
    if without := [run.name for run in ours if run.name not in drawn]:
        report(f"warning: there is no {column} in {some_of(without)}")
    return [group for group in found if group.runs]


def from_evaluations(group: Group) -> Group:
    """The stored evaluations, of those checkpoints that all of a game's runs have them for."""
    chosen = _measured_by(group, EVALUATIONS, EVALUATIONS)

    def cut(run: Run) -> Run:
        shared = _shared_evaluations(chosen.runs[run.game])
        series = {name: s.where(np.isin(s.steps, shared)) for name, s in run.series.items()}
        return replace(run, series={name: each for name, each in series.items() if each})

    return chosen.changed(cut)


def why_no_evaluations(groups: Sequence[Group], *, at_the_end: bool) -> str | None:
    """Say why the stored evaluations cannot score these groups, if they cannot."""
    if lacking := [name for group in groups for name in _lacking(group, EVALUATIONS, TRAIN)]:
        return f"there is none for {some_of(lacking)}"
    for runs in (runs for group in groups for runs in group.runs.values()):
        if not len(shared := _shared_evaluations(runs)):
            return f"those of {some_of([run.name for run in runs])} are of different updates"
        if at_the_end and shared[-1] < min(run.end for run in runs):
            return f"those of {some_of([run.name for run in runs])} end before the logs do"
    return None


def _shared_evaluations(runs: Sequence[Run]) -> np.ndarray:  # type: ignore[type-arg]
    return reduce(np.intersect1d, (run.measured[EVALUATIONS, TRAIN].steps for run in runs))
