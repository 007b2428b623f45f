"""Finds and reads the runs under a user's paths. A file that cannot be used stops no other."""

import os
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import joblib
import numpy as np

from train_procgen.analysis.foreign import ForeignRuns, split_of
from train_procgen.analysis.log_file import (
    DEVIATION,
    ON_TRAINING_LEVELS,
    Columns,
    LogFile,
    log_or_error,
)
from train_procgen.analysis.options import ReadingConfig
from train_procgen.analysis.series import (
    COLUMN,
    EVALUATIONS,
    ROLLOUTS,
    TEST,
    TRAIN,
    VALIDATION,
    Run,
    Series,
)
from train_procgen.errors import UsageError
from train_procgen.settings.identity import UNKNOWN_GAME, experiment_of
from train_procgen.settings.kinds import require_utf8
from train_procgen.storage.evaluations import (
    PROTOCOL,
    Entry,
    read_evaluations,
    read_report,
    require_own_score,
)
from train_procgen.storage.lookup import Report, walk
from train_procgen.storage.record import RunMetadata, read_metadata

_OWN_LOGS = ("progress.csv", "progress-test.csv")
_SPLITS = {"train": TRAIN, "all": TRAIN, "test": TEST}  # by evaluate's names of levels
_MOST_LISTED = 10
_BYTES_PER_PROCESS = 60_000_000  # take about as long to read as a process takes to start


@dataclass
class RunFinder:
    config: ReadingConfig
    report: Report
    column: str | None = None  # one more to read
    everything: bool = False  # whether to read all columns
    files: list[Path] = field(default_factory=list)  # those that turned out to be logs
    _problems: list[str] = field(default_factory=list)

    def find(self, paths: Sequence[str | os.PathLike[str]]) -> list[Run]:
        """Refuse a file that is named and cannot be used, and paths that hold no run at all."""
        named = [Path(path).expanduser() for path in paths]
        evaluated: dict[Path, list[Entry]] = defaultdict(list)
        for path in [path for path in named if path.suffix.lower() == ".json"]:
            named.remove(path)
            for folder, entries in read_report(path).items():
                evaluated[folder.resolve()] += entries
                named.append(folder)
        tables = {file.resolve(): file for path in named for file in self._tables(path)}
        by_run: dict[Path, dict[str, LogFile]] = defaultdict(dict)
        for file, log in self._read_all(list(tables.values()), named).items():
            stem, split = split_of(file)
            if by_run[stem].setdefault(split, log) is not log:
                self._pass_over(file, f"its run has another {split} log")

        runs, foreign = [], ForeignRuns(self.config, by_run)
        for stem, logs in by_run.items():
            try:
                if _is_ours(stem, logs):
                    run = self._own(stem.parent, logs, evaluated.get(stem.parent.resolve()))
                else:
                    run = foreign.describe(stem, logs)
                if not (measured := self._logged(run) | run.measured) and not self.everything:
                    raise UsageError("it has logged no return yet")
                runs.append(replace(run, measured=measured))
            except UsageError as error:
                self._pass_over(stem.parent if stem.name == "progress" else stem, error)
        self._tell_problems(bool(runs), named)
        foreign.tell_guesses(self.report)
        return runs

    def _tables(self, path: Path) -> list[Path]:
        require_utf8(path)
        if not os.path.isdir(path):
            return [path]
        tables = []
        for folder, names in walk(path):
            own = [name for name in names if name.lower().endswith(".csv")]
            if "config.json" in names and _OWN_LOGS[0] in own and _is_a_run(folder):
                for name in own:  # the others are copies, or results that were written there
                    if name.startswith("progress") and name not in _OWN_LOGS:
                        self._pass_over(folder / name, "it is not one of its run's two logs")
                own = [name for name in own if name in _OWN_LOGS]
            elif "config.json" in names and not own:
                self._pass_over(folder, "it has no log yet")
            tables += [folder / name for name in own]
        return tables

    def _read_all(self, files: list[Path], named: list[Path]) -> dict[Path, LogFile]:
        config, usual = self.config, Columns()
        wanted = Columns(
            (*(config.train_column or ()), *usual.train),
            (*(config.test_column or ()), *usual.test),
            (*(config.steps_column or ()), *usual.steps),
            config.steps_per_row,
            [self.column] if self.column else [],
            self.everything,
        )
        ours = replace(usual, extra=wanted.extra, everything=self.everything)

        def columns(file: Path) -> Columns:
            is_ours = wanted != ours and file.name in _OWN_LOGS and _is_a_run(file.parent)
            return ours if is_ours else wanted

        size, logs = sum(file.stat().st_size for file in files if os.path.isfile(file)), {}
        in_parallel = joblib.Parallel(min(joblib.cpu_count(), 1 + size // _BYTES_PER_PROCESS))
        read = in_parallel(joblib.delayed(log_or_error)(file, columns(file)) for file in files)
        for file, log in zip(files, read, strict=True):
            if isinstance(log, LogFile):
                logs[file] = log
            elif file in named:
                raise UsageError(f"cannot read {file}: {log}")
            else:
                self._pass_over(file, log)
        self.files += logs
        return logs

    def _own(self, folder: Path, logs: dict[str, LogFile], entries: list[Entry] | None) -> Run:
        metadata = read_metadata(folder / "config.json")
        experiment = experiment_of(metadata.settings, metadata.launches)
        if experiment.game == UNKNOWN_GAME and self.config.env_name:
            experiment = replace(experiment, game=self.config.env_name)
        has_test = TEST in logs or logs[TRAIN].test
        if has_test and (why := metadata.launches[-1].get("test_levels_not_unseen")):
            self.report(f"warning: the test levels of {folder} may not be unseen: {why}")
        for entry in entries or ():
            require_own_score(entry, metadata)
        try:
            entries = entries or read_evaluations(folder, metadata)
        except UsageError as error:
            self.report(f"warning: {error}")
        if not entries:
            return Run(str(folder), experiment, {}, logs=logs)
        protocol = {name: entries[-1].get(name) for name in PROTOCOL}
        # The scores of an extended run's earlier ends are no curve.
        newest = {e["update"] for e in entries if e.get("launches") == entries[-1].get("launches")}
        measured, is_curve = _evaluated(entries, metadata), len(newest) > 1
        return Run(str(folder), experiment, measured, protocol, logs, has_evaluated_curve=is_curve)

    def _logged(self, run: Run) -> dict[tuple[str, str], Series]:
        """Name each column of returns by how it was measured."""
        found = {(ROLLOUTS, s): log.series(log.train, run.learners) for s, log in run.logs.items()}
        if (log := run.logs.get(TEST)) and (not log.train or self.config.test_column):
            found[ROLLOUTS, TEST] = log.series(log.test, run.learners) or found[ROLLOUTS, TEST]
        found |= {(COLUMN, s): log.series(self.column, run.learners) for s, log in run.logs.items()}
        main = run.logs.get(TRAIN) or run.logs[TEST]
        on_training_levels = main.series(ON_TRAINING_LEVELS, run.learners)
        # `learn` and other programs measure this column as they do eprewmean. `train` does not.
        is_validation = on_training_levels or main.series(DEVIATION)
        found[VALIDATION, TRAIN] = on_training_levels
        if not found.get(key := (VALIDATION if is_validation else ROLLOUTS, TEST)):
            found[key] = main.series(main.test, run.learners)
        return {key: series for key, series in found.items() if series}

    def _pass_over(self, path: Path, why: object) -> None:
        self._problems.append(f"{path}: {why}")

    def _tell_problems(self, has_runs: bool, paths: list[Path]) -> None:
        shown, more = self._problems[:_MOST_LISTED], len(self._problems) - _MOST_LISTED
        shown += [f"{more} more"] if more > 0 else []
        if paths and not has_runs:
            reasons = "".join(f"\n  {problem}" for problem in shown)
            raise UsageError(f"there is no log to use in {', '.join(map(str, paths))}{reasons}")
        for problem in shown:
            self.report(f"warning: passing over {problem}")


def _is_a_run(folder: Path) -> bool:
    """Whether this program wrote the folder's log. Others write a config.json too."""
    try:
        with (folder / _OWN_LOGS[0]).open("rb") as log:
            return b"global_timesteps" in log.read(2**16) and os.path.exists(folder / "config.json")
    except OSError:
        return False


def _is_ours(stem: Path, logs: dict[str, LogFile]) -> bool:
    counts_as_we_do = all(log.counts_all_learners for log in logs.values())
    return counts_as_we_do and stem.name == "progress" and stem.with_name("config.json").exists()


def _evaluated(entries: list[Entry], metadata: RunMetadata) -> dict[tuple[str, str], Series]:
    returns: dict[str, dict[int, float]] = defaultdict(dict)
    for entry in entries:
        if split := _SPLITS.get(entry["levels"]):
            returns[split][entry["update"]] = entry["mean_return"]
    measured = {}
    for split, by_update in returns.items():
        updates, values = np.array(sorted(by_update.items())).T
        measured[EVALUATIONS, split] = Series(
            updates * metadata.plan().global_batch, updates, values
        )
    return measured
