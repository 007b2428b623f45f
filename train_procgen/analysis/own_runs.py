"""Reads this program's run folders. No other module of `analysis` knows what they store."""

import json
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

from train_procgen.analysis.frame import (
    EVALUATIONS,
    OTHER,
    OVERLAP,
    REPLAYED,
    ROLLOUTS,
    TEST,
    TRAIN,
    UNSEEN,
    Description,
    make_rows,
)
from train_procgen.analysis.log_file import GLOBAL_STEPS
from train_procgen.errors import UsageError
from train_procgen.settings.environment import EnvConfig
from train_procgen.settings.identity import UNKNOWN_GAME, Identity, as_seeds, identity, usual_setup
from train_procgen.settings.spec import RunSpec
from train_procgen.storage.evaluations import (
    Entry,
    read_evaluations,
    read_report,
    require_own_score,
)
from train_procgen.storage.record import RECORD_NAME, read_record
from train_procgen.storage.study import methods_below

log = logging.getLogger(__name__)

RECORD, LOGS = RECORD_NAME, ("progress.csv", "progress-test.csv")
Reports = dict[Path, list[Entry]]  # the results of `evaluate --json`, by resolved run folder
_CHOOSE_LEVELS = ("levels", "start_level", "num_levels")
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


def methods_of_sweeps(paths: Sequence[Path]) -> list[list[str]]:
    """The labels of the methods, in their order, of each sweep in or below `paths`."""
    return [methods for path in paths for methods in methods_below(path)]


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
        log.warning(f"the test levels of {folder} may have been trained on: {why}")
    if experiment.setup.get("curriculum") == "plr":
        is_biased = (logged.source == ROLLOUTS) & (logged.split == TRAIN)
        logged = logged.assign(split=logged.split.mask(is_biased, REPLAYED))

    entries = reports.get(folder.resolve(), [])
    for entry in entries:
        require_own_score(entry, record)
    try:
        entries = entries or read_evaluations(folder, record)
    except UsageError as error:
        log.warning(str(error))
    by_name: dict[str, list[Entry]] = defaultdict(list)
    for entry in entries:
        by_name[entry.get("name", "")].append(entry)
    try:
        evaluated = [_rows_of_evaluation(name, its, record.spec) for name, its in by_name.items()]
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise UsageError(f"evaluate did not write its scores ({error!r})") from None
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


def _rows_of_evaluation(name: str, entries: list[Entry], spec: RunSpec) -> DataFrame:
    # An extended run has a score at each of its earlier ends, and those make no learning curve.
    newest = {e["update"] for e in entries if e.get("launches") == entries[-1].get("launches")}
    latest = {
        (split, entry["update"], _protocol(entry, spec)): (value, entry.get("capped_episodes", 0))
        for entry in entries
        for split, value in _scores(entry).items()
    }
    splits, updates, protocols, values, capped = zip(
        *(key + latest[key] for key in sorted(latest)), strict=True
    )
    return make_rows(
        [update * spec.global_batch for update in updates],
        updates,
        values,
        split=splits,
        source=EVALUATIONS,
        evaluation=name,
        protocol=protocols,
        capped=list(map(int, capped)),
        averaged=True,
        on_curve=len(newest) > 1,
    )


def _scores(entry: Entry) -> dict[str, float | None]:
    """An entry's scores by split. Chosen levels are test levels only if none was trained on."""
    is_held_out = entry["levels"] == "chosen" and entry.get("held_out") is True
    if (split := TEST if is_held_out else _SPLITS.get(entry["levels"], OTHER)) != TEST:
        return {split: entry["mean_return"]}
    unseen = entry["new_layouts"]["mean_return"] if entry.get("new_layouts") else None
    return {TEST: entry["mean_return"], UNSEEN: unseen, OVERLAP: entry.get("overlap")}


def _protocol(entry: Entry, spec: RunSpec) -> str:
    """The entry's protocol, as protocols.py describes it."""
    protocol = {name: value for name, value in entry["protocol"].items() if name != "seed"}
    played = {name: entry.get(name, getattr(spec.config, name)) for name in EnvConfig.names()}
    wrappers = spec.config.evaluation_addons or ()
    own = {"wrappers": wrappers, "own_options": (wrappers and spec.config.part_options) or {}}
    given = protocol.get("game_options", {})
    protocol["game_options"] = {
        name: value
        for name, value in given.items()
        if name in _CHOOSE_LEVELS or value != getattr(spec.config, name)
    }
    return json.dumps(protocol | own | {"played": played | given})
