"""Keeps past rollouts for an algorithm, and saves them without their frames.

PPG's 32 rollouts hold 6.4 GB of frames. The environments are deterministic, so a checkpoint needs
only their state at the first rollout's start and the actions. A resume plays the frames again.
"""

from __future__ import annotations

import zlib
from collections.abc import Sequence

import numpy as np

from train_procgen.arrays import Batch, State
from train_procgen.core.acting_rule import SHIFT
from train_procgen.core.runner import Runner
from train_procgen.errors import UsageError


class RolloutBuffer(Sequence[Batch]):
    """A list of rollouts, oldest first. It holds the rollouts' own arrays, and never copies them.

    Each has "obs" and "actions", and the logits, their shift and the `entries` that it came with.
    """

    def __init__(self, capacity: int, entries: Sequence[str], is_normalized: bool) -> None:
        self._is_normalized = is_normalized
        self.capacity, self._entries = capacity, ("obs", "actions", "logits", SHIFT, *entries)
        self.clear()

    def __len__(self) -> int:
        return len(self._rollouts)

    def __getitem__(self, index: int) -> Batch:  # type: ignore[override]
        return self._rollouts[index]

    def clear(self) -> None:
        self._rollouts: list[Batch] = []
        self._starts: list[State] = []  # the runner's state before each rollout

    def append(self, rollout: Batch, start: State) -> None:
        """`start` is the state that the runner exported before it collected `rollout`."""
        if len(self) == self.capacity:
            raise UsageError(f"the algorithm must clear its buffer after {self.capacity} rollouts")
        self._rollouts.append({name: rollout[name] for name in self._entries if name in rollout})
        # A wrapper's state can change between rollouts, as level replay's tables do.
        self._starts.append({"wrappers": start["wrappers"]} if self._starts else start)

    def export_state(self) -> list[State]:
        """Vectors are small, so they are stored. So is what running statistics have normalized."""
        stored = []
        for rollout, start in zip(self._rollouts, self._starts, strict=True):
            entries = dict(rollout)
            if rollout["obs"].ndim > 3 and not self._is_normalized:
                entries["obs"] = _checksum(rollout)
            if rollout["actions"].dtype == np.int64:
                entries["actions"] = rollout["actions"].astype(np.uint16)
            stored.append({"entries": entries, "start": start})
        return stored

    def restore_state(self, stored: list[State], runner: Runner) -> bool:
        """Play the frames again on `runner`, and return whether they came out as they were.

        The runner's own state must be restored afterwards.
        """
        is_exact = True
        for each in stored:
            rollout = dict(each["entries"])
            if rollout["actions"].dtype == np.uint16:
                rollout["actions"] = rollout["actions"].astype(np.int64)
            if isinstance(expected := rollout["obs"], int):
                rollout["obs"] = runner.replay(each["start"], rollout)
                is_exact &= _checksum(rollout) == expected
            self.append(rollout, each["start"])
        return is_exact


def _checksum(rollout: Batch) -> int:
    return zlib.crc32(rollout["obs"][:, -1].tobytes())
