"""The file in which a sweep records its methods' order, for the columns of `graph`'s table."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from train_procgen.errors import UsageError
from train_procgen.storage.files import reading_json
from train_procgen.storage.lookup import walk
from train_procgen.storage.outputs import write_json

_NAME = "sweep.json"


def write_methods(folder: Path, labels: Sequence[str]) -> None:
    write_json(folder / _NAME, {"methods": list(labels)})


def methods_below(top: Path) -> Iterator[list[str]]:
    """The labels of each sweep whose folder is `top`, or lies below it."""
    for file in (folder / _NAME for folder, names in walk(top) if _NAME in names):
        with suppress(UsageError), reading_json(file, "a sweep", megabytes=1) as content:
            if labels := list(map(str, content["methods"])):
                yield labels
