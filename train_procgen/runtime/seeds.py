"""Independent random streams, all derived from a run's one seed."""

import zlib

import numpy as np


def random_stream(seed: int | None, *purpose: str | int) -> np.random.Generator:
    """The stream named by `purpose`. No stream depends on which others exist or were used."""
    key = [zlib.crc32(part.encode()) if isinstance(part, str) else part for part in purpose]
    return np.random.default_rng(np.random.SeedSequence(seed, spawn_key=key))
