"""The file in which a sweep records its methods' order, for the columns of `graph`'s table."""

import json
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from train_procgen.storage.files import read_at_most
from train_procgen.storage.lookup import walk
from train_procgen.storage.outputs import write_json

_NAME = "sweep.json"


def write_methods(folder: Path, labels: Sequence[str]) -> None:
    write_json(folder / _NAME, {"methods": list(labels)})


def read_methods(folder: Path) -> list[str]:
    """The labels, or none if the folder is not a sweep's."""
    with suppress(OSError, ValueError, LookupError, TypeError):
        return list(map(str, json.loads(read_at_most(folder / _NAME, 1))["methods"]))
    return []


def methods_below(top: Path) -> list[list[str]]:
    """The labels of each sweep whose folder is `top`, or lies below it."""
    found = (read_methods(folder) for folder, names in walk(top) if _NAME in names)
    return [labels for labels in found if labels]
