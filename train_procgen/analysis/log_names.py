"""Tells from their names which files make one log, and which run and split that log is of."""

import re
import shlex
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from train_procgen.analysis.formats import read_events, read_monitors, read_table
from train_procgen.analysis.frame import TEST, TRAIN
from train_procgen.analysis.log_file import Columns, Log
from train_procgen.analysis.options import ReadingConfig
from train_procgen.analysis.other_runs import GAME

Reader = Callable[[Sequence[Path], Columns], list[Log]]
_BY_PREFERENCE = (read_table, read_monitors, read_events)  # a program may write all three
_SPLIT = re.compile(r"(?:^|[-_. ])(train|test|rank0*[1-9]\d*)$", re.IGNORECASE)
_WORD_START, _WORD_END = r"(?:(?<![A-Za-z])|(?<=[a-z])(?=[A-Z]))", r"(?![a-z])"
_TEST_FILE = re.compile(rf"{_WORD_START}(?i:test|eval|valid|val(?![a-z])|unseen|held)")
_TEST_FOLDER = re.compile(
    rf"{_WORD_START}(?i:test(s|ing)?|eval(s|uations?)?|val(id|idation)?|unseen|held(out)?){_WORD_END}"
)
_FORMAT_WORDS = re.compile(r"(\.?monitor)?\.csv$|^events", re.IGNORECASE)


class LogFiles(NamedTuple):
    name: Path  # its file. Several files together are called monitor.csv, or events
    files: list[Path]
    read: Reader


class Place(NamedTuple):
    """Where a log belongs."""

    stem: Path  # the name that a run's training log and test log share
    split: str
    rank: int  # of several logs for one place, the lowest is used
    doubt: str | None = None  # why its returns may not be of that split, and what settles it


def is_log_name(name: str) -> bool:
    return name.lower().endswith(".csv") or "tfevents" in name


def logs_among(files: Iterable[Path]) -> list[LogFiles]:
    """A folder's numbered monitor files are one log, and so are its event files."""
    logs: dict[tuple[Path, Reader], list[Path]] = defaultdict(list)
    for file in files:
        if file.name.endswith("monitor.csv"):
            name = file.with_name(re.sub(r"^[\d.]+(?=monitor)", "", file.name))
            logs[name, read_monitors].append(file)
        elif "tfevents" in file.name and file.suffix.lower() != ".csv":
            inner = re.fullmatch(r"tb(-rank\d+)?", file.parent.name)  # baselines' folder for them
            name = (
                file.parent.with_name(f"events{inner[1] or ''}")
                if inner
                else file.parent / "events"
            )
            logs[name, read_events].append(file)
        else:
            logs[file, read_table].append(file)
    return [LogFiles(name, its, read) for (name, read), its in logs.items()]


def place_of(log: LogFiles, config: ReadingConfig, top: Path) -> Place:
    """Follow --test_log and --train_log, or else the end of the log's name.

    The names of the folders between `top` and the log may also cast doubt on its split.
    """
    for split, pattern in ((TEST, config.test_log), (TRAIN, config.train_log)):
        parts = map(re.escape, (pattern or "").split("*"))
        if pattern and (found := re.search(f"(?<![^/]){'([^/]*)'.join(parts)}$", str(log.name))):
            name = _FORMAT_WORDS.sub("", "-".join(found.groups())).strip("-_. ")
            return Place(Path(found.string[: found.start()], name or "progress"), split, rank=-1)
    name = _FORMAT_WORDS.sub("", log.name.name)
    said = _SPLIT.search(name)
    split = TEST if said and said[1].lower() != "train" else TRAIN
    stem = log.name.parent / (_SPLIT.sub("", name) or "progress")
    doubt = (_doubt(log.name, top) or _doubt(log.files[0], top)) if split == TRAIN else None
    return Place(stem, split, _BY_PREFERENCE.index(log.read), doubt)


def _doubt(file: Path, top: Path) -> str | None:
    folders = file.parent.relative_to(top).parts if file.parent.is_relative_to(top) else ()
    if found := _TEST_FILE.search(file.name):
        end = f"*{file.name[found.start() - 1 :]}" if found.start() else file.name
        pattern = shlex.quote(GAME.sub("*", end))
        return f"by its name it may be a test log. Give --test_log {pattern}, or else --train_log"
    for index, folder in enumerate(folders):
        if _TEST_FOLDER.search(folder):
            tests = shlex.quote(GAME.sub("*", "/".join([*folders[index:], "*"])))
            return (
                f"by its folder it may be a test log. If it is, name both kinds of log, as in "
                f"--train_log {_TEST_FOLDER.sub('train', tests)} --test_log {tests}. If it is not, "
                f"give --train_log {shlex.quote(GAME.sub('*', file.name))}"
            )
    return None
