"""Finds the logs under a user's paths and reads them. A file that cannot be used stops no other."""

import logging
import os
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import joblib
import pandas
from pandas import DataFrame

from train_procgen.analysis import own_runs
from train_procgen.analysis.csv_file import find
from train_procgen.analysis.formats import TIDY_LAYOUT
from train_procgen.analysis.frame import Runs, name_runs, until
from train_procgen.analysis.groups import group_runs, join_groups
from train_procgen.analysis.log_file import Columns, Labels, Log, rows_of_logs
from train_procgen.analysis.log_names import LogFiles, Place, is_log_name, logs_among, place_of
from train_procgen.analysis.options import GraphConfig, ReadingConfig
from train_procgen.analysis.other_runs import describe_other_run, run_name
from train_procgen.analysis.published import openai_alone, openai_beside
from train_procgen.errors import UsageError
from train_procgen.settings.kinds import require_utf8
from train_procgen.settings.spelling import nearest
from train_procgen.storage.lookup import is_run_folder, walk
from train_procgen.storage.record import RECORD_NAME
from train_procgen.storage.study import methods_below

log = logging.getLogger(__name__)

Paths = Sequence[str | os.PathLike[str]]
_RunKey = tuple[Path, Labels]  # the stem of a run's logs, and what their files say of it
_MOST_LISTED = 10  # of the files that are skipped
_BYTES_PER_PROCESS = 60_000_000  # take about as long to read as a process takes to start


def read_study(
    paths: Paths, reading: ReadingConfig, config: GraphConfig, *, for_paper: bool = False
) -> tuple[DataFrame, list[Path], list[str]]:
    """Return the frame of all measurements, the logs that were read, and each sweep's baseline.

    With no paths, the frame holds OpenAI's results. A table `for_paper` leaves no run folder out.
    """
    reader = _Reader(reading, Columns(extra=config.column))
    if config.published_steps and not paths:
        raise UsageError("--published_steps needs a path. For OpenAI's runs alone, use --max_steps")
    runs = reader.read(paths) if paths else openai_alone(reading, config.max_steps)
    used = {Path(run.name).resolve() for run in runs if os.path.isdir(run.name)}
    if for_paper and (unused := [f for f in reader.run_folders if f.resolve() not in used]):
        raise UsageError(
            f"a paper's table leaves no run out, and {name_runs(list(map(str, unused)))} cannot be "
            "scored. Finish it with train --resume and run evaluate --store, or move it away"
        )
    cut = until(runs, config.max_steps) if config.max_steps else runs
    if (late := [run.name for run in runs if run not in cut]) or not cut:
        names = name_runs(late) or "OpenAI's runs"
        raise UsageError(f"--max_steps {config.max_steps} is before the first score of {names}")
    runs = cut
    if config.published and paths:
        runs |= openai_beside(runs, config.published_steps)
    sweeps = [labels for path in paths for labels in methods_below(Path(path).expanduser())]
    order = [] if reading.group else [method for methods in sweeps for method in methods]
    groups = group_runs(runs, reading.group or (), order)
    return join_groups(groups), reader.files, list(dict.fromkeys(each[0] for each in sweeps))


def read_logs(paths: Paths, config: ReadingConfig) -> DataFrame:
    """Return a row for each row of each log, with all of its columns after those of its run."""
    reader, tables = _Reader(config, Columns(everything=True)), []
    for group, runs in group_runs(reader.read(paths), config.group or ()).items():
        for run in runs:
            about = {"group": group, "game": run.game, "seed": run.seed, "run": run.name}
            for split, its in sorted(run.logs.items(), reverse=True):
                ours = about | {"split": split, "steps": its.steps.astype(int)}
                tables.append(DataFrame(ours | dict(its.table.items()) | ours))
    return pandas.concat(tables, ignore_index=True)


@dataclass
class _Reader:
    config: ReadingConfig
    columns: Columns  # those to read in our own logs. For other programs', flags change them
    files: list[Path] = field(default_factory=list)  # the files that turned out to be logs
    run_folders: set[Path] = field(default_factory=set)  # all of ours, even if they have no log
    skipped: list[str] = field(default_factory=list)  # the files that cannot be used, with reasons

    def read(self, paths: Paths) -> Runs:
        """Read all runs. Refuse a named file that cannot be used, and paths with no run at all."""
        named, reports = own_runs.open_reports([Path(path).expanduser() for path in paths])
        by_run = self._read_files(named)
        theirs = {key: logs for key, logs in by_run.items() if not _is_ours(Path(f"{key[0]}.csv"))}
        runs: Runs = {}
        warnings: dict[str, list[str]] = defaultdict(list)  # the runs that each is about
        config, column = self.config, self.columns.extra
        for (stem, labels), logs in by_run.items():
            try:
                if (stem, labels) not in theirs:
                    run, rows = own_runs.read_own_run(
                        stem.parent, logs, column, reports, config.env_name
                    )
                else:
                    run, said = describe_other_run(stem, labels, logs, config)
                    rows = rows_of_logs(run.logs, column, prefer_test=bool(config.test_column))
                    for warning in said:
                        warnings[warning].append(run.name)
                if rows.empty and not self.columns.everything:
                    raise UsageError("it has logged no return yet")
                runs[run] = rows
            except UsageError as error:
                self.skipped.append(f"{run_name(stem, labels)}: {error}")
        self._report_skipped(named, has_runs=bool(runs))
        self._require_named_columns([its for logs in theirs.values() for its in logs.values()])
        for warning, names in warnings.items():
            log.warning(f"for {name_runs(names)}, {warning}")
        return runs

    def _read_files(self, named: list[Path]) -> dict[_RunKey, dict[str, Log]]:
        """Read the logs at these paths, and return them by their run and their split."""
        # Where paths lie side by side, as those of run/* do, their own names tell them apart.
        parents = Counter(path.parent for path in named)
        tops = {
            file: path.parent if parents[path.parent] > 1 else path
            for path in named
            for file in self._log_files(path)
        }
        files = {file.resolve(): file for file in tops}.values()
        size = sum(file.stat().st_size for file in files if os.path.isfile(file))
        in_parallel = joblib.Parallel(min(joblib.cpu_count(), 1 + size // _BYTES_PER_PROCESS))
        found = logs_among(files)
        results = in_parallel(joblib.delayed(_logs_or_error)(f, self._columns(f)) for f in found)
        placed: list[tuple[Place, Path, Log]] = []
        for each, result in zip(found, results, strict=True):
            config = ReadingConfig() if _is_ours(each.name) else self.config
            place = place_of(each, config, tops[each.files[0]])
            if isinstance(result, list):
                self.files += each.files
                has_returns = any(
                    its.has_values(its.train) and not its.labels.split for its in result
                )
                if _is_ours(each.name) or not (place.doubt and has_returns):
                    placed += [(place, each.name, its) for its in result]
                    continue
            problem = f"{each.name}: {place.doubt if isinstance(result, list) else result}"
            if set(each.files) & set(named):
                raise UsageError(f"cannot read {problem}. {TIDY_LAYOUT}")
            self.skipped.append(problem)
        return self._by_run(placed)

    def _by_run(self, placed: list[tuple[Place, Path, Log]]) -> dict[_RunKey, dict[str, Log]]:
        """What one of a run's files says of the run also holds for those that say nothing."""
        said: dict[Path, set[Labels]] = defaultdict(set)
        for place, _, its in placed:
            said[place.stem] |= {its.labels._replace(split="")} - {Labels()}
        places: dict[tuple[_RunKey, str], list[tuple[int, Path, Log]]] = defaultdict(list)
        homes: dict[Labels, _RunKey] = {}
        for place, name, its in placed:
            labels = min(said[place.stem]) if len(said[place.stem]) == 1 else its.labels
            run = place.stem, labels._replace(split="")
            if all(its.labels):  # the run's other split may be in any file
                first = homes.setdefault(run[1], run)
                run = run if (first, its.labels.split) in places else first
            places[run, its.labels.split or place.split].append((place.rank, name, its))
        by_run: dict[_RunKey, dict[str, Log]] = defaultdict(dict)
        for (run, split), candidates in places.items():
            (rank, name, by_run[run][split]), *others = sorted(candidates, key=lambda c: c[:2])
            for other_rank, other, _ in others:
                if other_rank == rank:
                    raise UsageError(
                        f"{name} and {other} may each be the {split} log of one run. Give "
                        f"--{split}_log {name.name} or --{split}_log {other.name}"
                    )
                self.skipped.append(f"{other}: the {split} log of its run is {name.name}")
        return by_run

    def _log_files(self, path: Path) -> list[Path]:
        require_utf8(path)
        if not os.path.isdir(path):
            return [path]
        files = []
        for folder, names in walk(path):
            tables = [name for name in names if is_log_name(name)]
            if is_run_folder(folder):  # its other tables are copies, or results
                self.run_folders.add(folder)
                for name in tables:
                    if name.startswith("progress") and name not in own_runs.LOGS:
                        self.skipped.append(f"{folder / name}: it is not one of its run's two logs")
                tables = [name for name in tables if name in own_runs.LOGS]
            if RECORD_NAME in names and not tables:
                self.skipped.append(f"{folder}: it has no log yet")
            files += [folder / name for name in tables]
        return files

    def _columns(self, found: LogFiles) -> Columns:
        if _is_ours(found.name):
            return self.columns
        return replace(
            self.columns,
            train=self.config.train_column or self.columns.train,
            test=self.config.test_column or self.columns.test,
            steps=(*(self.config.steps_column or ()), *self.columns.steps),
            steps_per_row=self.config.steps_per_row,
        )

    def _require_named_columns(self, theirs: list[Log]) -> None:
        """Refuse a flag for a column that no other program's log has."""
        columns = {name for its in theirs for name in its.header}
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
            problem = f"there is no log to use in {', '.join(map(str, paths))}"
            raise UsageError("\n  ".join([problem, *listed]) + f"\n{TIDY_LAYOUT}")
        for reason in listed:
            log.warning(f"skipping {reason}")


def _is_ours(file: Path) -> bool:
    return file.name in own_runs.LOGS and is_run_folder(file.parent)


def _logs_or_error(found: LogFiles, columns: Columns) -> list[Log] | UsageError:
    try:
        require_utf8(found.name)
        return found.read(found.files, columns)
    except UsageError as error:
        return error
