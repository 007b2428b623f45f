"""Finds the logs under a user's paths and reads them. A file that cannot be used stops no other."""

import logging
import os
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import joblib
import pandas
from pandas import DataFrame

from train_procgen.analysis import own_runs
from train_procgen.analysis.csv_file import find
from train_procgen.analysis.frame import TEST, Runs, name_runs, until
from train_procgen.analysis.groups import group_runs, join_groups
from train_procgen.analysis.log_file import Columns, Log, rows_of_logs
from train_procgen.analysis.log_names import LogFiles, is_log_name, logs_among, place_of
from train_procgen.analysis.options import GraphConfig, ReadingConfig
from train_procgen.analysis.other_runs import describe_other_run, run_name
from train_procgen.analysis.published import openai_alone, openai_beside
from train_procgen.errors import UsageError
from train_procgen.settings.kinds import nearest, require_utf8
from train_procgen.storage.lookup import walk

log = logging.getLogger(__name__)

Paths = Sequence[str | os.PathLike[str]]
_MOST_LISTED = 10  # of the files that are skipped
_BYTES_PER_PROCESS = 60_000_000  # take about as long to read as a process takes to start


def read_study(
    paths: Paths, reading: ReadingConfig, config: GraphConfig
) -> tuple[DataFrame, list[Path], list[str]]:
    """Return the frame of all measurements, the logs that were read, and each sweep's baseline.

    With no paths, the frame holds OpenAI's results.
    """
    reader = _Reader(reading, Columns(extra=config.column))
    if config.published_steps and not paths:
        raise UsageError("--published_steps needs a path. For OpenAI's runs alone, use --max_steps")
    runs = reader.read(paths) if paths else openai_alone(reading, config.max_steps)
    cut = until(runs, config.max_steps) if config.max_steps else runs
    if (late := [run.name for run in runs if run not in cut]) or not cut:
        names = name_runs(late) or "OpenAI's runs"
        raise UsageError(f"--max_steps {config.max_steps} is before the first score of {names}")
    runs = cut
    if config.published and paths:
        runs |= openai_beside(runs, config.published_steps)
    sweeps = own_runs.methods_of_sweeps([Path(path).expanduser() for path in paths])
    order = [] if reading.group else [method for methods in sweeps for method in methods]
    groups = group_runs(runs, reading.group or (), order)
    return join_groups(groups), reader.files, list(dict.fromkeys(each[0] for each in sweeps))


def read_logs(paths: Paths, config: ReadingConfig) -> DataFrame:
    """Return a row for each row of each log, with all of its columns after those of its run."""
    reader, tables = _Reader(config, Columns(everything=True)), []
    for group, runs in group_runs(reader.read(paths), config.group or ()).items():
        for run in runs:
            about = {"group": group, "game": run.game, "seed": run.seed, "run": run.name}
            for split, its in sorted(reader.logs[run.stem].items(), reverse=True):
                ours = about | {"split": split, "steps": its.steps.astype(int)}
                tables.append(DataFrame(ours | dict(its.table.items()) | ours))
    return pandas.concat(tables, ignore_index=True)


@dataclass
class _Reader:
    config: ReadingConfig
    columns: Columns  # those to read in our own logs. For other programs', flags change them
    files: list[Path] = field(default_factory=list)  # the files that turned out to be logs
    logs: dict[Path, dict[str, Log]] = field(default_factory=dict)  # by stem and split
    skipped: list[str] = field(default_factory=list)  # the files that cannot be used, with reasons

    def read(self, paths: Paths) -> Runs:
        """Read all runs. Refuse a named file that cannot be used, and paths with no run at all."""
        named, reports = own_runs.open_reports([Path(path).expanduser() for path in paths])
        by_stem = self._read_files(named)
        has_test_log = any(
            TEST in logs and not logs[TEST].counts_all_learners for logs in by_stem.values()
        )
        runs: Runs = {}
        warnings: dict[str, list[str]] = defaultdict(list)  # the runs that each is about
        for stem, logs in by_stem.items():
            try:
                if stem.name == "progress" and own_runs.is_run_folder(stem.parent):
                    rows, game = self._rows(logs), self.config.env_name
                    run, rows = own_runs.read_own_run(stem.parent, rows, reports, game)
                else:
                    run, learners, said = describe_other_run(stem, logs, self.config, has_test_log)
                    logs = {split: its.over_learners(learners) for split, its in logs.items()}
                    rows = self._rows(logs)
                    for warning in said:
                        warnings[warning].append(run.name)
                if rows.empty and not self.columns.everything:
                    raise UsageError("it has logged no return yet")
                runs[replace(run, stem=stem)], self.logs[stem] = rows, logs
            except UsageError as error:
                self.skipped.append(f"{run_name(stem)}: {error}")
        self._report_skipped(named, has_runs=bool(runs))
        self._require_named_columns()
        for warning, names in warnings.items():
            log.warning(f"for {name_runs(names)}, {warning}")
        return runs

    def _rows(self, logs: dict[str, Log]) -> DataFrame:
        return rows_of_logs(logs, self.columns.extra, prefer_test=bool(self.config.test_column))

    def _read_files(self, named: list[Path]) -> dict[Path, dict[str, Log]]:
        """Read the logs at these paths, and return them by their run's stem and their split."""
        files = {file.resolve(): file for path in named for file in self._log_files(path)}.values()
        size = sum(file.stat().st_size for file in files if os.path.isfile(file))
        in_parallel = joblib.Parallel(min(joblib.cpu_count(), 1 + size // _BYTES_PER_PROCESS))
        found = logs_among(files)
        results = in_parallel(joblib.delayed(_log_or_error)(f, self._columns(f)) for f in found)
        places: dict[tuple[Path, str], list[tuple[int, Path, Log]]] = defaultdict(list)
        for each, result in zip(found, results, strict=True):
            place = place_of(each, ReadingConfig() if _is_ours(each) else self.config)
            if isinstance(result, Log):
                self.files += each.files
                if not (place.doubt and result.has_values(result.train)):
                    places[place.stem, place.split].append((place.rank, each.name, result))
                    continue
            problem = f"{each.name}: {place.doubt if isinstance(result, Log) else result}"
            if set(each.files) & set(named):
                raise UsageError(f"cannot read {problem}")
            self.skipped.append(problem)
        by_stem: dict[Path, dict[str, Log]] = defaultdict(dict)
        for (stem, split), candidates in places.items():
            (rank, name, by_stem[stem][split]), *others = sorted(candidates, key=lambda c: c[:2])
            for other_rank, other, _ in others:
                if other_rank == rank:
                    raise UsageError(
                        f"{name} and {other} may each be the {split} log of one run. Give "
                        f"--{split}_log {name.name} or --{split}_log {other.name}"
                    )
                self.skipped.append(f"{other}: the {split} log of its run is {name.name}")
        return by_stem

    def _log_files(self, path: Path) -> list[Path]:
        require_utf8(path)
        if not os.path.isdir(path):
            return [path]
        files = []
        for folder, names in walk(path):
            tables = [name for name in names if is_log_name(name)]
            if own_runs.is_run_folder(folder):  # its other tables are copies, or results
                for name in tables:
                    if name.startswith("progress") and name not in own_runs.LOGS:
                        self.skipped.append(f"{folder / name}: it is not one of its run's two logs")
                tables = [name for name in tables if name in own_runs.LOGS]
            elif own_runs.RECORD in names and not tables:
                self.skipped.append(f"{folder}: it has no log yet")
            files += [folder / name for name in tables]
        return files

    def _columns(self, found: LogFiles) -> Columns:
        if _is_ours(found):
            return self.columns
        return replace(
            self.columns,
            train=self.config.train_column or self.columns.train,
            test=self.config.test_column or self.columns.test,
            steps=(*(self.config.steps_column or ()), *self.columns.steps),
            steps_per_row=self.config.steps_per_row,
        )

    def _require_named_columns(self) -> None:
        """Refuse a flag for a column that no other program's log has."""
        theirs = (
            logs for stem, logs in self.logs.items() if not own_runs.is_run_folder(stem.parent)
        )
        columns = {name for logs in theirs for its in logs.values() for name in its.header}
        for flag in ("train_column", "test_column", "steps_column"):
            for name in getattr(self.config, flag) or ():
                if not find(columns, [name]):
                    raise UsageError(
                        f"--{flag} {name} is not allowed: no log of another program has that "
                        f"column{nearest(name, columns)}"
                    )

    def _report_skipped(self, paths: list[Path], *, has_runs: bool) -> None:
        listed, rest = self.skipped[:_MOST_LISTED], self.skipped[_MOST_LISTED:]
        if rest:
            listed.append(f"{len(rest)} more")
        if not has_runs:
            reasons = "".join(f"\n  {reason}" for reason in listed)
            raise UsageError(f"there is no log to use in {', '.join(map(str, paths))}{reasons}")
        for reason in listed:
            log.warning(f"skipping {reason}")


def _is_ours(found: LogFiles) -> bool:
    return found.name.name in own_runs.LOGS and own_runs.is_run_folder(found.name.parent)


def _log_or_error(found: LogFiles, columns: Columns) -> Log | UsageError:
    try:
        require_utf8(found.name)
        return found.read(found.files, columns)
    except UsageError as error:
        return error
