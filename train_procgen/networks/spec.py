"""Describes a network well enough to rebuild it. Needs no TensorFlow, so files are checked fast."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from train_procgen.arrays import Array
from train_procgen.config.games import ACTION_NAMES, FRAME_SHAPE
from train_procgen.errors import UsageError

IMPALA, CUSTOM = "impala", "custom"
CONVOLUTIONS_PER_STAGE = 5
Shapes = dict[str, tuple[int, ...]]


@dataclass(frozen=True)
class NetworkSpec:
    trunk: str = IMPALA  # or CUSTOM: a user's function, which is never stored
    frame_shape: tuple[int, ...] = FRAME_SHAPE
    actions: int = len(ACTION_NAMES)
    depths: tuple[int, ...] = (16, 32, 32)
    latent: int = 256

    def __post_init__(self) -> None:
        sizes = (*self.frame_shape, self.actions, *self.depths, self.latent)
        plausible = all(isinstance(size, int) and 0 < size <= 2**16 for size in sizes)
        if not plausible or self.trunk not in (IMPALA, CUSTOM) or not 0 < len(self.depths) <= 16:
            raise UsageError(f"{self} is not a network that can be built")
        if self.trunk == IMPALA and len(self.frame_shape) != 3:
            raise UsageError(f"IMPALA needs [height, width, channel] frames: {self.frame_shape}")

    def impala_shapes(self) -> Shapes:
        """The trunk's variables under baselines' names: the convolutions, then the dense layer."""
        height, width, channels = self.frame_shape
        kernels: list[tuple[int, ...]] = []
        for depth in self.depths:
            kernels += [(3, 3, channels, depth)]
            kernels += [(3, 3, depth, depth)] * (CONVOLUTIONS_PER_STAGE - 1)
            height, width, channels = -(-height // 2), -(-width // 2), depth
        kernels.append((height * width * channels, self.latent))
        shapes: Shapes = {}
        for index, kernel in enumerate(kernels):
            shapes |= {f"layer_{index}/kernel": kernel, f"layer_{index}/bias": kernel[-1:]}
        return shapes

    def head_shapes(self) -> Shapes:
        policy = {"pi/w": (self.latent, self.actions), "pi/b": (self.actions,)}
        return policy | {"vf/w": (self.latent, 1), "vf/b": (1,)}


def check_arrays(arrays: Mapping[str, Array], shapes: Shapes) -> None:
    """Refuse anything but finite arrays of exactly these names and shapes."""
    for name in [*shapes, *arrays]:
        found = arrays[name].shape if name in arrays else "nothing"
        if found != shapes.get(name):
            raise UsageError(
                f"it holds {found} for {name}, where the network has {shapes.get(name, 'nothing')}"
            )
        if not np.isfinite(arrays[name]).all():
            raise UsageError(f"its {name} is not finite")


def glorot_uniform(shape: tuple[int, ...], rng: np.random.Generator) -> Array:
    limit = math.sqrt(6 / (math.prod(shape[:-2]) * (shape[-2] + shape[-1])))
    return rng.uniform(-limit, limit, shape).astype(np.float32)


def orthogonal(shape: tuple[int, ...], gain: float, rng: np.random.Generator) -> Array:
    left, _, right = np.linalg.svd(rng.normal(size=shape), full_matrices=False)
    matrix: Array = gain * (left @ right)
    return matrix.astype(np.float32)
