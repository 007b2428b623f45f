"""Reads the train command's settings from TOML, or from the config.json of a run."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import tomli

from train_procgen.errors import UsageError
from train_procgen.settings.kinds import Several
from train_procgen.settings.options import Fields, convert
from train_procgen.settings.resolve import Layer, combine, repeating
from train_procgen.settings.training import DERIVED, FLAGS, FileConfig
from train_procgen.storage.files import read_at_most
from train_procgen.storage.record import read_record

_ALIASES = {f.metadata["alias"]: name for name, f in FLAGS.items() if f.metadata["alias"]}


def layers_of(given: Mapping[str, Any]) -> list[Layer]:
    """The layers of a command line: the file that --config names, if any, and then the flags."""
    flags = {name: value for name, value in given.items() if name != "config"}
    if not (name := FileConfig.pick(given).config):
        return [flags]
    is_a_run = Path(name).is_dir() or name.lower().endswith(".json")
    table = {} if is_a_run else read_toml(Path(name))
    try:
        if not is_a_run:
            return [as_typed(table), flags]
        record = read_record(Path(name))
        if record.made_by != "train":
            raise UsageError(f"{record.made_by}() wrote it, and its environment is not stored")
        return [repeating(record.spec, combine([flags])), flags]
    except UsageError as error:
        raise UsageError(f"--config {name}: {error}") from None


def read_toml(path: Path) -> dict[str, Any]:
    try:
        return tomli.loads(read_at_most(path, 1).decode("utf-8-sig"))
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror or error}") from None
    except UnicodeDecodeError:
        raise UsageError(f"cannot read {path}: it is not UTF-8 text") from None
    except (ValueError, RecursionError) as error:
        is_unquoted = "Invalid value" in str(error)
        hint = '. Text needs straight quotation marks, as in "easy"' if is_unquoted else ""
        raise UsageError(f"cannot read {path}: {error}{hint}") from None


def as_typed(table: Mapping[str, Any], fields: Fields = FLAGS) -> dict[str, Any]:
    """Check a table's values as if they had been typed as flags. Options of parts stay text."""
    settings: dict[str, Any] = {}
    for key, value in table.items():
        name = _ALIASES.get(key, key)
        if name == "config":
            raise UsageError("config cannot be set in a file: write the other file's settings here")
        if name in (*settings, *DERIVED, "global_envs") or isinstance(value, dict):
            raise UsageError(f"{key} is {'given twice' if name in settings else 'not a setting'}")
        typed = [str(item) for item in value] if isinstance(value, list) else str(value)
        if name in fields and isinstance(fields[name].metadata["kind"], Several):
            typed = typed if isinstance(typed, list) else [typed]
        elif isinstance(typed, list):
            raise UsageError(f"{key} takes one value, and not the list {value}")
        settings[name] = convert(fields[name], typed) if name in fields else typed
    return settings
