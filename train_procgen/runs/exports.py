"""The result files that users ask for."""

import csv
import io
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from train_procgen.runs.files import write_whole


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
    if isinstance(value, Path) and str(value).lstrip().startswith(tuple("=+-@")):
        return f"./{value}"
    return value
