"""Independent random streams, all derived from a run's one seed."""

import zlib
from collections.abc import Callable

import numpy as np

from train_procgen.arrays import State


def random_stream(seed: int | None, *purpose: str | int) -> np.random.Generator:
    """The stream named by `purpose`. No stream depends on which others exist or were used."""
    key = [zlib.crc32(part.encode()) if isinstance(part, str) else part for part in purpose]
    return np.random.default_rng(np.random.SeedSequence(seed, spawn_key=key))


class SavedStreams:
    """The random streams of one rank whose positions a checkpoint stores, by name.

    `derive` returns the new stream of a name, and of any further numbers.
    """

    def __init__(self, derive: Callable[..., np.random.Generator]) -> None:
        self._derive, self._streams = derive, dict[str, np.random.Generator]()

    def __getitem__(self, name: str) -> np.random.Generator:
        if name not in self._streams:
            self._streams[name] = self._derive(name)
        return self._streams[name]

    def export_state(self) -> State:
        return {name: rng.bit_generator.state for name, rng in self._streams.items()}

    def restore_state(self, state: State) -> None:
        for name, position in state.items():
            self[name].bit_generator.state = position

    def restart(self, update: int) -> None:
        """Start all streams anew, for a rank that has no stored streams of its own."""
        for name, rng in self._streams.items():
            rng.bit_generator.state = self._derive(name, update).bit_generator.state
