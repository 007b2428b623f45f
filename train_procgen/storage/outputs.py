"""Writes the result files that users ask for with flags such as --json and --csv."""

import csv
import io
import json
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from train_procgen.errors import UsageError
from train_procgen.storage.files import write_whole

_OWN_PATHS = re.compile(
    r"config\.json|progress(-test)?\.csv|\.lock|wandb\.log|videos/best-\d+\.mp4"
    r"|evaluations\.json|sweep\.(log|failure)|\.(sweep|evaluations)-lock"
    r"|checkpoints(/(\d+|.*\.safetensors))?|(tensorboard|wandb|code/[0-9a-f]+|set-aside-[^/]*)/.*",
    re.IGNORECASE,  # some file systems ignore case
)


def check_outputs(outputs: Mapping[str, str | None], inputs: Mapping[Path, str]) -> None:
    """Refuse the files, by flag, that cannot be written or that would replace one of `inputs`."""
    taken = {os.path.realpath(path): what for path, what in inputs.items()}
    for flag, output in outputs.items():
        if output:
            if problem := _problem(Path(output), taken):
                raise UsageError(f"--{flag} {output} is not allowed: {problem}")
            taken[os.path.realpath(output)] = f"the file of --{flag}"


def require_empty(flag: str, folder: str, but_for: str = "") -> None:
    """Refuse a folder, for many files, in which one of them could replace another's."""
    if os.path.exists(folder) and not (
        os.path.isdir(folder) and all(p.name == but_for for p in Path(folder).iterdir())
    ):
        raise UsageError(f"--{flag} {folder} is not allowed: use a new or empty folder")
    if belongs_to_a_run(Path(folder, "0.npz")) or belongs_to_a_run(Path(folder)):
        raise UsageError(f"--{flag} {folder} is not allowed: it belongs to a run")


def _problem(path: Path, taken: Mapping[str, str]) -> str | None:
    target = Path(os.path.realpath(path))  # writing goes through a link
    for folder in (path.parent, target.parent):
        if not os.path.isdir(folder):
            return f"there is no folder {folder}"
    if os.path.lexists(target) and not os.path.isfile(target):
        return "it is not a regular file"
    if not os.access(target.parent, os.W_OK):
        return f"{target.parent} cannot be written"
    if str(target) in taken:
        return f"it is {taken[str(target)]}"
    if belongs_to_a_run(path) or re.fullmatch(r"\d+\.safetensors", target.name.lower()):
        return "it belongs to a run"
    return None


def belongs_to_a_run(path: Path) -> bool:
    """Whether a run has written this file or may write it, however the path is spelt.

    A run's own file may be a link, so every step of a chain of links is checked.
    """
    spellings = [Path(os.path.abspath(path)), Path(os.path.realpath(path.parent), path.name)]
    while os.path.islink(link := spellings[-1]) and len(spellings) < 42:
        linked = link.parent / link.readlink()
        spellings += [linked, Path(os.path.realpath(linked.parent), linked.name)]
    return any(
        _OWN_PATHS.fullmatch(spelling.relative_to(folder).as_posix())
        and any(os.path.exists(folder / name) for name in ("checkpoints", "progress.csv"))
        for spelling in spellings
        for folder in spelling.parents
    )


def write_json(path: Path, content: Mapping[str, Any]) -> None:
    write_whole(path, (json.dumps(content, indent=2, allow_nan=False) + "\n").encode())


def write_csv(path: Path, rows: Sequence[Mapping[str, Any]]) -> None:
    text = io.StringIO()
    writer = csv.DictWriter(text, list(rows[0]), lineterminator="\n")
    writer.writeheader()
    writer.writerows({column: _cell(value) for column, value in row.items()} for row in rows)
    write_whole(path, text.getvalue().encode(errors="backslashreplace"))


def _cell(value: Any) -> Any:
    """A spreadsheet would run the text =name as a formula, but not after an apostrophe."""
    is_formula = isinstance(value, Path | str) and str(value).lstrip().startswith(tuple("=+-@"))
    return f"'{value}" if is_formula else value
