"""Reads this program's run folders. No other module of `analysis` knows what they store."""

import logging
import os
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import pandas
from pandas import DataFrame

from train_procgen.analysis.frame import EVALUATIONS, ROLLOUTS, TEST, TRAIN, Description, make_rows
from train_procgen.analysis.log_file import GLOBAL_STEPS
from train_procgen.errors import UsageError
from train_procgen.settings.identity import UNKNOWN_GAME, Identity, as_seeds, identity, usual_setup
from train_procgen.storage.evaluations import (
    PROTOCOL,
    Entry,
    read_evaluations,
    read_report,
    require_own_score,
)
from train_procgen.storage.record import RECORD_NAME, read_record
from train_procgen.storage.study import read_methods

log = logging.getLogger(__name__)

RECORD, LOGS = RECORD_NAME, ("progress.csv", "progress-test.csv")
Reports = dict[Path, list[Entry]]  # the results of `evaluate --json`, by resolved run folder
_SPLITS = {"train": TRAIN, "all": TRAIN, "test": TEST}  # by evaluate's names for the levels


def is_run_folder(folder: Path) -> bool:
    """Whether this program wrote the folder. Other programs write a config.json too."""
    for name in LOGS if os.path.exists(folder / RECORD) else ():
        with suppress(OSError), (folder / name).open("rb") as file:
            if GLOBAL_STEPS.encode() in file.read(2**16):
                return True
    return False


def open_reports(paths: Sequence[Path]) -> tuple[list[Path], Reports]:
    """Replace each of `evaluate`'s JSON files by the folders that it scores, and read it."""
    files = [path for path in paths if path.suffix.lower() == ".json"]
    folders: list[Path] = []
    reports: Reports = defaultdict(list)
    for file in files:
        for folder, entries in read_report(file).items():
            folders.append(folder)
            reports[folder.resolve()] += entries
    return [path for path in paths if path not in files] + folders, reports


def methods_of_sweeps(paths: Sequence[Path]) -> list[str]:
    """The labels of the methods, in their order, of those paths that are a sweep's folder."""
    return [method for path in paths for method in read_methods(path)]


def read_own_run(
    folder: Path, logged: DataFrame, reports: Reports, env_name: str | None
) -> tuple[Description, DataFrame]:
    """Describe a run, and add its evaluations to the rows of its logs.

    A report's evaluations take the place of the stored ones. `env_name` is the game of a run that
    does not record one.
    """
    record = read_record(folder)
    experiment = identity(record.spec)
    if experiment.game == UNKNOWN_GAME and env_name:
        experiment = replace(experiment, game=env_name)
    why = record.launches[-1].test_levels_not_unseen
    if why and (logged.split == TEST).any():
        log.warning(f"the test levels of {folder} may not be unseen: {why}")
    if experiment.setup.get("curriculum") == "plr":
        logged = logged.assign(biased=(logged.source == ROLLOUTS) & (logged.split == TRAIN))

    entries = reports.get(folder.resolve(), [])
    for entry in entries:
        require_own_score(entry, record)
    try:
        entries = entries or read_evaluations(folder, record)
    except UsageError as error:
        log.warning(str(error))
    evaluated = _rows_of_evaluations(entries, record.spec.global_batch)
    description = _describe(str(folder), experiment, usual_setup(record.spec))
    return description, pandas.concat([logged, *evaluated])


def one_per_seed(runs: Sequence[Description]) -> list[Description]:
    """Of one group's runs of a game, keep the first of each seed, by the rule `evaluate` uses."""

    def describe(run: Description) -> tuple[str, Identity]:
        setup = run.setup | {"label": run.title}
        return run.name, Identity(setup, run.game, run.seed, run.doubts)

    return as_seeds(runs, describe)


def _describe(name: str, experiment: Identity, defaults: dict[str, Any]) -> Description:
    def without_label(setup: dict[str, Any]) -> dict[str, Any]:
        return {name: value for name, value in setup.items() if name != "label"}

    return Description(
        name,
        experiment.game,
        kind="own",
        title=experiment.setup["label"],
        setup=without_label(experiment.setup),
        seed=experiment.seed,
        defaults=defaults,
        transfer_setup=without_label(experiment.as_transfer().setup),
        doubts=experiment.doubts,
    )


def _rows_of_evaluations(entries: list[Entry], steps_per_update: int) -> list[DataFrame]:
    # An extended run has a score at each of its earlier ends, and those make no learning curve.
    newest = {e["update"] for e in entries if e.get("launches") == entries[-1].get("launches")}
    latest = {(_SPLITS[e["levels"]], e["update"]): e for e in entries if e["levels"] in _SPLITS}
    return [
        make_rows(
            [update * steps_per_update],
            [update],
            [entry["mean_return"]],
            split=split,
            source=EVALUATIONS,
            protocol={name: entry.get(name) for name in PROTOCOL if name != "seed"},
            averaged=True,
            on_curve=len(newest) > 1,
        )
        for (split, update), entry in sorted(latest.items())
    ]
