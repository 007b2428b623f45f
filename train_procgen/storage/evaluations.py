"""The scores that `evaluate` writes: to a run's evaluations.json, or to a report of its own.

A stored entry has the "name" of its evaluation and the "protocol" by which it was measured. All of
a run's entries of one name have one protocol.
"""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from train_procgen.errors import UsageError
from train_procgen.settings.environment import EnvConfig
from train_procgen.settings.protocol import Protocol
from train_procgen.storage.files import naming, reading_json
from train_procgen.storage.lock import take_lock
from train_procgen.storage.lookup import numbered_checkpoints
from train_procgen.storage.migrations import FORMAT_VERSION, migrate_evaluations
from train_procgen.storage.outputs import write_json
from train_procgen.storage.record import RunRecord

FILE_NAME = "evaluations.json"
Entry = dict[str, Any]
_LOCK = ".evaluations-lock"


def read_evaluations(folder: Path, record: RunRecord) -> list[Entry]:
    """The entries, by update. Those of another run, or of updates since redone, are left out."""
    return _read_stored(folder, record)[0]


def finished_update(folder: Path, record: RunRecord) -> int:
    """The update at which the run ended, or 0 if it has not. No checkpoint is needed to tell."""
    if record.finished:
        return record.finished
    is_scored = any(e["update"] == record.spec.updates for e in read_evaluations(folder, record))
    return record.spec.updates if is_scored else 0


def last_update(folder: Path, record: RunRecord) -> int:
    """The run's last update that is saved, or at which it ended."""
    return max(0, finished_update(folder, record), *numbered_checkpoints(folder / "checkpoints"))


def require_same_protocol(folder: Path, record: RunRecord, name: str, protocol: Protocol) -> None:
    """Refuse to store scores under a name that already has scores of another protocol."""
    for entry in read_evaluations(folder, record):
        if entry["name"] == name and entry["protocol"] != protocol:
            raise UsageError(
                f"{folder} already has the evaluation {name!r}, with "
                f"{entry['protocol'].changes_to(protocol)}. Store this one under another --name, "
                "or pass --replace"
            )


def store_evaluations(
    folder: Path,
    record: RunRecord,
    results: Sequence[Entry],
    method: Mapping[str, Any],
    name: str,
    *,
    replace: bool = False,
) -> None:
    """Add `results`, which have one protocol, under `name`.

    The scores that they displace stay in the file, under "replaced". Those are the name's scores
    of the same updates and, with `replace`, all of its scores that have another protocol.
    """
    new = [{**each, **method, "name": name, "launches": len(record.launches)} for each in results]
    protocol, updates = Protocol.of(new[0]), {entry["update"] for entry in new}
    with naming(folder / FILE_NAME), take_lock(folder / _LOCK, patience=60):
        if not replace:  # again, as another command may have stored scores meanwhile
            require_same_protocol(folder, record, name, protocol)
        kept, (current, replaced) = list[Entry](), _read_stored(folder, record)
        for entry in current:
            is_displaced = entry["update"] in updates or entry["protocol"] != protocol
            (replaced if entry["name"] == name and is_displaced else kept).append(entry)
        lists = {"results": sorted(kept + new, key=lambda e: e["update"]), "replaced": replaced}
        content: Entry = {"format_version": FORMAT_VERSION, "run_id": record.run_id}
        for key, entries in lists.items():
            content[key] = [
                entry | {"protocol": Protocol.of(entry).as_stored()} for entry in entries
            ]
        write_json(folder / FILE_NAME, content)


def read_report(path: Path) -> dict[Path, list[Entry]]:
    """The entries of a file that `evaluate --json` wrote, by their run folders."""
    by_run: dict[Path, list[Entry]] = {}
    with reading_json(path, "evaluate") as report:
        for result in report["results"]:
            if "dropout" in result:
                raise ValueError("it is the dropout command's")
            entry = _checked(report["method"] | result)
            entry |= {"launches": int(entry["launches"])} if "launches" in entry else {}
            folder = Path(entry["checkpoint"]).parent.parent
            by_run.setdefault(folder, []).append(entry | {"protocol": Protocol.of(entry)})
    return by_run


def provenance(record: RunRecord | None) -> Entry:
    """The fields by which a report's entry is later told from one of the folder's next run."""
    return {"run_id": record.run_id, "launches": len(record.launches)} if record else {}


def require_own_score(entry: Entry, record: RunRecord) -> None:
    """Refuse a report's entry unless it is of the run now in the folder, and states its changes."""
    stated = entry["protocol"].game_options
    is_chosen = entry["levels"] == "chosen"
    names = set(EnvConfig.names()) - {
        *stated,
        *(() if is_chosen else ("num_levels", "start_level")),
    }
    recorded = {name: value for name, value in record.spec.settings.items() if name in names}
    if changed := [name for name, value in recorded.items() if entry.get(name, value) != value]:
        raise UsageError(f"it was evaluated with another {', '.join(changed)} than it trained with")
    if not _is_current(provenance(record) | entry, record):
        raise UsageError(
            f"its update {entry['update']} was evaluated before the run was replaced or that "
            "update was trained again: evaluate it anew"
        )


def _read_stored(folder: Path, record: RunRecord) -> tuple[list[Entry], list[Entry]]:
    """The entries that count, and those that are only kept."""
    if not (path := folder / FILE_NAME).exists():
        return [], []
    with reading_json(path, "evaluate") as stored:
        migrate_evaluations(stored)
        current, others = list[Entry](), list(stored["replaced"])
        for entry in stored["results"]:
            entry = {"run_id": stored["run_id"], **_checked(entry), "name": str(entry["name"])}
            is_current = _is_current(entry, record)
            (current if is_current else others).append(entry | {"protocol": Protocol.of(entry)})
    return current, others


def _checked(entry: Entry) -> Entry:
    numbers = {"update": int(entry["update"]), "mean_return": float(entry["mean_return"])}
    return entry | numbers | {"levels": str(entry["levels"])}


def _is_current(entry: Entry, record: RunRecord) -> bool:
    since = record.launches[entry["launches"] :]
    is_redone = any(launch.from_update < entry["update"] for launch in since)
    return entry["run_id"] == record.run_id and not is_redone
