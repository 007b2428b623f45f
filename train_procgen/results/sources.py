"""Finds the runs under a user's paths. They may be ours, baselines' or in OpenAI's layout."""

import os
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from train_procgen.config.environment import EnvConfig
from train_procgen.config.games import GAMES
from train_procgen.config.kinds import require_utf8
from train_procgen.config.plan import experiment_settings
from train_procgen.config.presets import PRESETS
from train_procgen.config.training import ExperimentConfig, ValidationConfig
from train_procgen.errors import UsageError
from train_procgen.results.log_file import (
    EVALUATED,
    ON_TRAINING_LEVELS,
    RETURN,
    LogFile,
    NotALogError,
    read_log,
)
from train_procgen.results.options import ForeignConfig
from train_procgen.results.published import paper_levels
from train_procgen.results.series import TEST, TRAIN, Run
from train_procgen.runs.lookup import Report
from train_procgen.runs.metadata import read_metadata

_TEST_LOG = re.compile(r"[-_](test|rank\d+)$")
_SPLIT = re.compile(r"[-_](train|test|rank\d+)$")
_GAME = re.compile(rf"(?<![a-z])({'|'.join(GAMES)})(?![a-z])", re.IGNORECASE)
_SEED = re.compile(r"(?<![a-z])(run|seed|s)[-_= ]?\d+|(?<![^/])\d(?![^/])", re.IGNORECASE)


def find_tables(paths: Sequence[str], report: Report) -> list[Path]:
    """List the files that are named, and the CSV files in and below the folders, once each."""
    found = {file.resolve(): file for path in paths for file in _tables(Path(path), report)}
    for file in found.values():
        require_utf8(file)
    return list(found.values())


def find_runs(
    files: Sequence[Path], foreign: ForeignConfig, report: Report
) -> tuple[list[Run], list[Path]]:
    """Return the runs, and those of `files` that turned out to be logs."""
    logs: dict[Path, dict[str, LogFile]] = defaultdict(dict)
    read = []
    for file in files:
        split = TEST if _TEST_LOG.search(file.stem) else TRAIN
        stem = file.with_name(_SPLIT.sub("", file.stem) or file.stem)
        try:
            log = read_log(file)
        except NotALogError as why:
            report(f"warning: passing over {file}: {why}")
            continue
        read.append(file)
        if logs[stem].setdefault(split, log) is not log:
            report(f"warning: passing over {file}: its run has another {split} log")
    if any(TEST in its and not its[TEST].counts_all_learners for its in logs.values()):
        foreign = replace(foreign, restrict_training_set=True)
    runs = [
        _own(stem, its, foreign, report) or _foreign(stem, its, foreign, report)
        for stem, its in logs.items()
    ]
    return runs, read


def _tables(path: Path, report: Report) -> Iterator[Path]:
    path = path.expanduser()
    if not os.path.isdir(path):
        yield path
        return
    seen = set()
    for folder, inner, names in os.walk(path, followlinks=True):
        is_new = os.path.realpath(folder) not in seen
        seen.add(os.path.realpath(folder))
        inner[:] = sorted(n for n in inner if is_new and not n.startswith((".", "set-aside-")))
        own = [name for name in sorted(names) if name.lower().endswith(".csv") and name[0] != "."]
        yield from (Path(folder, name) for name in own)
        if "config.json" in names and not own:
            report(f"warning: passing over {folder}: it has no log yet")


def _own(
    stem: Path, logs: dict[str, LogFile], foreign: ForeignConfig, report: Report
) -> Run | None:
    path = stem.with_name("config.json")
    is_ours = all(log.counts_all_learners for log in logs.values())
    if not (is_ours and stem.name == "progress" and os.path.exists(path)):
        return None
    metadata = read_metadata(path)
    game = metadata.settings.get("env_name") or foreign.env_name or "your environment"
    unknown = [] if "env_name" in metadata.settings else EnvConfig.names()
    idle = ("env_name", *unknown, *ValidationConfig.names())
    setup = {k: v for k, v in experiment_settings(metadata.plan()).items() if k not in idle}
    run = _run(stem, game, setup, logs, 1)
    if TEST in run.series and (why := metadata.launches[-1].get("test_levels_not_unseen")):
        report(f"warning: the test levels of {run.name} may not be unseen: {why}")
    if setup["curriculum"] == "plr" and TRAIN in logs:
        if evaluated := logs[TRAIN].series(ON_TRAINING_LEVELS, 1):
            return replace(run, series=run.series | {TRAIN: evaluated})
        report(f"warning: level replay biases the training returns of {run.name}")
    return run


def _foreign(stem: Path, logs: dict[str, LogFile], foreign: ForeignConfig, report: Report) -> Run:
    """Describe another program's run. The path gives its game and experiment, or else the flags."""
    names = [
        stem.name,
        *reversed(Path(os.path.relpath(stem.parent)).parts),
        stem.resolve().parent.name,
    ]
    named = next((found for name in names if (found := _GAME.findall(name))), [])
    game = ",".join(dict.fromkeys(named)).lower() or foreign.env_name
    if not game:
        raise UsageError(f"{_name(stem)} does not record its game: give --env_name")
    mode, learners = foreign.distribution_mode, foreign.learners
    levels = paper_levels(mode, foreign.restrict_training_set)
    with suppress(StopIteration):
        preset = next(PRESETS[key] for name in names for key in PRESETS if key in name)
        mode, levels = preset.distribution_mode, preset.num_levels
        if _GAME.search(stem.name):  # OpenAI's own layout, and so their number of learners
            learners = preset.global_envs // ExperimentConfig.num_envs
    for flag, value in (("env_name", game), ("distribution_mode", mode), ("learners", learners)):
        if getattr(foreign, flag) not in (None, value):
            report(f"warning: by its name {_name(stem)} has {flag} {value}, whatever --{flag} says")
    if not learners and not all(log.counts_all_learners for log in logs.values()):
        report(f"warning: {_name(stem)} is taken to have one learner; --learners says otherwise")
    own_name = stem.with_name(stem.name.removeprefix("progress") or "_")
    unnumbered = _SEED.sub("", _GAME.sub("", str(own_name)))
    source = "/".join(filter(None, (part.strip("-_ .") for part in unnumbered.split("/"))))
    setup = {"logs": source or "other logs", "distribution_mode": mode, "num_levels": levels}
    return _run(stem, game, setup, logs, learners or 1)


def _run(
    stem: Path, game: str, setup: dict[str, Any], logs: dict[str, LogFile], learners: int
) -> Run:
    series = {split: log.series(RETURN, learners) for split, log in logs.items()}
    if TEST not in logs:
        series[TEST] = logs[TRAIN].series(EVALUATED, learners)
    return Run(_name(stem), game, setup, {split: each for split, each in series.items() if each})


def _name(stem: Path) -> str:
    return str(stem.parent if stem.name == "progress" else stem)
