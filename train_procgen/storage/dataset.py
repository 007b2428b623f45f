"""A dataset's folder: a file for each episode, and dataset.json, which says what made them."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

import numpy as np

from train_procgen.errors import UsageError
from train_procgen.storage.files import PARTIAL, naming, reading_json
from train_procgen.storage.lock import take_lock
from train_procgen.storage.outputs import require_empty, write_json

_DESCRIPTION, _LOCK = "dataset.json", ".lock"


class DatasetFolder:
    def __init__(self, path: Path) -> None:
        self.path = path

    def file(self, index: int) -> Path:
        return self.path / f"{index:07d}.npz"

    @contextmanager
    def claimed(self, description: Mapping[str, Any]) -> Iterator[None]:
        """Keep other jobs out of a folder that is new, or has a dataset of the same "recipe"."""
        self._require_own(description)
        with naming(self.path):
            self.path.mkdir(parents=True, exist_ok=True)
            try:
                lock = take_lock(self.path / _LOCK)
            except BlockingIOError:
                raise UsageError(f"--output {self.path} is being written by another job") from None
        with lock:
            self._require_own(description)
            self.describe(description)
            for scratch in self.path.glob(f".*.npz.*{PARTIAL}"):
                scratch.unlink()
            yield

    def describe(self, description: Mapping[str, Any]) -> None:
        write_json(self.path / _DESCRIPTION, description)

    def episodes(self) -> dict[int, tuple[int, float]]:
        """The length and the return of each episode that is there, by its number."""
        found = {}
        for path in self.path.glob(f"{'[0-9]' * 7}.npz"):
            try:
                with np.load(path) as arrays:
                    rewards = arrays["rewards"]
            except (OSError, ValueError, KeyError, EOFError, BadZipFile) as error:
                raise UsageError(
                    f"cannot read {path} ({error}): delete it to collect it again"
                ) from None
            found[int(path.stem)] = len(rewards), float(rewards.sum(dtype=float))
        return found

    def _require_own(self, description: Mapping[str, Any]) -> None:
        if not (path := self.path / _DESCRIPTION).exists():
            require_empty("output", str(self.path), but_for=_LOCK)
            return
        with reading_json(path, "collect", megabytes=10) as stored:
            ours = json.loads(json.dumps(description))
            changes = [
                name for name, value in ours["recipe"].items() if stored["recipe"][name] != value
            ]
            is_smaller = ours["steps_asked"] < stored["steps_asked"]
        if changes:
            raise UsageError(
                f"--output {self.path} holds another dataset, which differs in {', '.join(changes)}"
                f" (see {_DESCRIPTION}): use a new folder"
            )
        if is_smaller:
            raise UsageError(
                f"--output {self.path} holds a dataset of {stored['steps_asked']:,} steps, which "
                "can only grow: use a new folder"
            )
