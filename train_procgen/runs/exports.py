"""Writes the result files that users ask for with flags such as --json and --csv."""

import csv
import io
import json
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from train_procgen.errors import UsageError
from train_procgen.runs.files import RUN_FILES, write_whole


def check_outputs(outputs: Mapping[str, str | None], inputs: Mapping[Path, str]) -> None:
    """Refuse the files, by flag, that cannot be written or that would replace one of `inputs`."""
    taken = {path.resolve(): what for path, what in inputs.items()}
    for flag, output in outputs.items():
        if output:
            if problem := _problem(Path(output), taken):
                raise UsageError(f"--{flag} {output} is not allowed: {problem}")
            taken[Path(output).resolve()] = f"the file of --{flag}"


def _problem(path: Path, taken: Mapping[Path, str]) -> str | None:
    if not os.path.isdir(path.parent):
        return f"there is no folder {path.parent}"
    if os.path.exists(path) and not os.path.isfile(path):
        return "it is not a regular file"
    if not os.access(path.parent, os.W_OK):
        return f"{path.parent} cannot be written"
    if path.resolve() in taken:
        return f"it is {taken[path.resolve()]}"
    beside = ("checkpoints", "progress.csv")
    if path.name in RUN_FILES and any(os.path.exists(path.parent / name) for name in beside):
        return "it belongs to a run"
    return None


def write_json(path: Path, content: Mapping[str, Any]) -> None:
    write_whole(path, (json.dumps(content, indent=2, allow_nan=False) + "\n").encode())


def write_csv(path: Path, rows: Sequence[Mapping[str, Any]]) -> None:
    text = io.StringIO()
    writer = csv.DictWriter(text, list(rows[0]), lineterminator="\n")
    writer.writeheader()
    writer.writerows({column: _cell(value) for column, value in row.items()} for row in rows)
    write_whole(path, text.getvalue().encode(errors="backslashreplace"))


def _cell(value: Any) -> Any:
    """A spreadsheet would run the path =name as a formula, but not the same path as ./=name."""
    if isinstance(value, Path | str) and str(value).lstrip().startswith(tuple("=+-@")):
        return f"./{value}"
    return value
