"""Reads this program's run folders. No other module of `analysis` knows what they store."""

import logging
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import pandas
from pandas import DataFrame

from train_procgen.analysis.formats import TIDY_LAYOUT
from train_procgen.analysis.frame import (
    COLUMN,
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
from train_procgen.analysis.log_file import Log, rows_of_logs
from train_procgen.analysis.protocols import Played
from train_procgen.errors import UsageError
from train_procgen.settings.identity import UNKNOWN_GAME, identity, usual_settings
from train_procgen.settings.level_history import why_none_is_unseen
from train_procgen.settings.spec import RunSpec
from train_procgen.storage.evaluations import (
    Entry,
    last_update,
    read_evaluations,
    read_report,
    require_own_score,
)
from train_procgen.storage.record import is_complete, read_record

log = logging.getLogger(__name__)

LOGS = ("progress.csv", "progress-test.csv")
Reports = dict[Path, list[Entry]]  # the results of `evaluate --json`, by resolved run folder
_SPLITS = {"train": TRAIN, "all": TRAIN, "test": TEST}  # by evaluate's names for the levels


def open_reports(paths: Sequence[Path]) -> tuple[list[Path], Reports]:
    """Replace each of `evaluate`'s JSON files by the folders that it scores, and read it."""
    files = [path for path in paths if path.suffix.lower() == ".json"]
    folders: list[Path] = []
    reports: Reports = defaultdict(list)
    for file in files:
        try:
            report = read_report(file)
        except UsageError as error:
            raise UsageError(f"{error}. {TIDY_LAYOUT}") from None
        for folder, entries in report.items():
            folders.append(folder)
            reports[folder.resolve()] += entries
    return [path for path in paths if path not in files] + folders, reports


def read_own_run(
    folder: Path,
    logs: Mapping[str, Log],
    column: str | None,
    reports: Reports,
    env_name: str | None,
) -> tuple[Description, DataFrame]:
    """Describe a run, and return the rows of its logs, of their `column` and of its evaluations.

    A report's evaluations take the place of the stored ones. `env_name` is the game of a run that
    does not record one.
    """
    record = read_record(folder)
    experiment = identity(record.spec)
    if experiment.game == UNKNOWN_GAME and env_name:
        experiment = replace(experiment, game=env_name)
    spec, recorded = record.spec, record.launches[-1].test_levels_not_unseen
    why_no_test = recorded or why_none_is_unseen([] if spec.knows_game else [None], spec.config)
    logged = rows_of_logs(logs, column, prefer_test=False)
    if why_no_test and (logged.split[logged.source != COLUMN] == TEST).any():
        log.warning(f"{folder} has no test score, as {why_no_test}. See --split other")
    if spec.config.curriculum == "plr":
        is_biased = (logged.source == ROLLOUTS) & (logged.split == TRAIN)
        logged = logged.assign(split=logged.split.mask(is_biased, REPLAYED))

    entries = reports.get(folder.resolve(), [])
    for entry in entries:
        require_own_score(entry, record)
    updates = int(max(each.steps.max(initial=0) for each in logs.values())) // spec.global_batch
    try:
        entries = entries or read_evaluations(folder, record)
        updates = max(updates, last_update(folder, record))
    except UsageError as error:
        log.warning(str(error))
    by_name: dict[str, list[Entry]] = defaultdict(list)
    for entry in entries:
        by_name[entry.get("name", "")].append(entry)
    try:
        evaluated = [_rows_of_evaluation(name, its, record.spec) for name, its in by_name.items()]
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise UsageError(f"evaluate did not write its scores ({error!r})") from None
    description = Description(
        **vars(experiment),
        name=str(folder),
        kind="own",
        defaults=usual_settings(spec),
        logs=logs,
        trained_steps=updates * spec.global_batch,
        finished=is_complete(spec, record, updates),
        has_test=not why_no_test,
    )
    return description, pandas.concat([logged, *evaluated])


def _rows_of_evaluation(name: str, entries: list[Entry], spec: RunSpec) -> DataFrame:
    # An extended run has a score at each of its earlier ends, and those make no learning curve.
    newest = {e["update"] for e in entries if e.get("launches") == entries[-1].get("launches")}
    latest = {
        (split, game, entry["update"], Played.of(entry, spec.config)): (
            value,
            own.get("capped_episodes", 0),
        )
        for entry in entries
        for game, own in (entry.get("by_game") or {"": entry}).items()
        for split, value in _scores(entry | own).items()
    }
    splits, games, updates, protocols, values, capped = zip(
        *(key + latest[key] for key in sorted(latest, key=lambda key: key[:3])), strict=True
    )
    return make_rows(
        [update * spec.global_batch for update in updates],
        updates,
        values,
        split=splits,
        source=EVALUATIONS,
        evaluation=name,
        protocol=list(protocols),
        part=games,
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
