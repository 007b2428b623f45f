"""The scores that `evaluate` writes: to a run's evaluations.json, or to a report of its own."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from train_procgen.errors import UsageError
from train_procgen.settings.environment import EnvConfig
from train_procgen.storage.files import read_at_most
from train_procgen.storage.outputs import write_json
from train_procgen.storage.record import RunRecord

FILE_NAME = "evaluations.json"
Entry = dict[str, Any]
# Scores are comparable only if they agree in these.
PROTOCOL = ("episodes", "seed", "deterministic", "max_steps", "addons", "addon_options")
_MEGABYTES = 100


def read_evaluations(folder: Path, record: RunRecord) -> list[Entry]:
    """The entries, by update. Those of another run, or of updates since redone, are left out."""
    if not (path := folder / FILE_NAME).exists():
        return []
    stored = _read(path, "results")
    try:
        return [
            entry | {"mean_return": float(entry["mean_return"]), "levels": str(entry["levels"])}
            for entry in stored["results"]
            if _is_current({"run_id": stored["run_id"], **entry}, record)
        ]
    except (LookupError, TypeError, ValueError) as error:
        raise UsageError(f"cannot read {path}: evaluate did not write it ({error!r})") from None


def store_evaluations(
    folder: Path, record: RunRecord, results: Sequence[Entry], method: Mapping[str, Any]
) -> None:
    """Add `results`. They replace those that the folder has of the same updates."""
    new = [{**entry, **method, "launches": len(record.launches)} for entry in results]
    updates = {entry["update"] for entry in new}
    kept = [entry for entry in read_evaluations(folder, record) if entry["update"] not in updates]
    entries = sorted(kept + new, key=lambda entry: entry["update"])
    write_json(folder / FILE_NAME, {"run_id": record.run_id, "results": entries})


def read_report(path: Path) -> dict[Path, list[Entry]]:
    """The entries of a file that `evaluate --json` wrote, by their run folders."""
    report, by_run = _read(path, "results", "method"), dict[Path, list[Entry]]()
    try:
        for entry in report["results"]:
            folder = Path(entry["checkpoint"]).parent.parent
            checked = {"update": int(entry["update"]), "mean_return": float(entry["mean_return"])}
            checked |= {"launches": int(entry["launches"])} if "launches" in entry else {}
            if entry["levels"] == "chosen" or "dropout" in entry:
                raise ValueError("its levels or its dropout are not the run's own")
            by_run.setdefault(folder, []).append(entry | checked | report["method"])
    except (LookupError, TypeError, ValueError) as error:
        raise UsageError(f"cannot use {path} as scores of run folders: {error}") from None
    return by_run


def provenance(record: RunRecord | None) -> Entry:
    """The fields by which a report's entry is later told from one of the folder's next run."""
    return {"run_id": record.run_id, "launches": len(record.launches)} if record else {}


def require_own_score(entry: Entry, record: RunRecord) -> None:
    """Refuse a report's entry unless it is of the run now in the folder, on that run's game."""
    names = [name for name in EnvConfig.names() if name not in ("num_levels", "start_level")]
    recorded = {name: value for name, value in record.spec.settings.items() if name in names}
    if changed := [name for name, value in recorded.items() if entry.get(name, value) != value]:
        raise UsageError(f"it was evaluated with another {', '.join(changed)} than it trained with")
    if not _is_current(provenance(record) | entry, record):
        raise UsageError(
            f"its update {entry['update']} was evaluated before the run was replaced or that "
            "update was trained again: evaluate it anew"
        )


def _is_current(entry: Entry, record: RunRecord) -> bool:
    since = record.launches[entry["launches"] :]
    is_redone = any(launch.from_update < entry["update"] for launch in since)
    return entry["run_id"] == record.run_id and not is_redone


def _read(path: Path, *keys: str) -> Any:
    try:
        content = json.loads(read_at_most(path, _MEGABYTES))
    except (OSError, ValueError, RecursionError) as error:
        raise UsageError(f"cannot read {path}: {error}") from None
    if not (isinstance(content, dict) and content.keys() >= set(keys)):
        raise UsageError(f"cannot read {path}: evaluate did not write it")
    return content
