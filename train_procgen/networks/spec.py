"""The description of a network that a checkpoint stores, and the shapes of its weights."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from train_procgen.arrays import Array
from train_procgen.errors import UsageError
from train_procgen.settings.games import ACTION_NAMES, FRAME_SHAPE
from train_procgen.settings.network import (
    CONVOLUTIONAL,
    DEPTHS,
    IMPALA,
    IMPOOLA,
    MLP,
    NetworkConfig,
    Spaces,
)
from train_procgen.settings.user_code import code_in

CUSTOM = "custom"  # the trunk is a user's function, whose code is never stored
CONVOLUTIONS_PER_STAGE = 5
MLP_UNITS = 64
VALUE_NETWORKS = ("shared", "detached", "separate")
VALUE_PREFIX, PARTS_PREFIX = "value/", "parts/"  # of a separate value trunk, and of added layers
Shapes = dict[str, tuple[int, ...]]


@dataclass(frozen=True)
class NetworkSpec:
    trunk: str = IMPALA
    obs_shape: tuple[int, ...] = FRAME_SHAPE
    actions: int = len(ACTION_NAMES)
    depths: tuple[int, ...] = DEPTHS
    latent: int = 256
    dtype: str = "uint8"
    continuous: bool = False
    lstm: int = 0
    frame_stack: int = 1
    space_to_depth: int = 1
    normalize_obs: bool = False
    value_network: str = "shared"  # one of VALUE_NETWORKS
    value_support: tuple[float, ...] = ()  # if the value is a distribution, its bins' values
    greedy: bool = False  # whether the agent takes its best action, and does not sample one

    def __post_init__(self) -> None:
        sizes = (*self.obs_shape, self.actions, *self.depths, self.latent, self.frame_stack)
        sizes += (self.space_to_depth,)
        plausible = all(isinstance(n, int) and 0 < n <= 2**16 for n in (*sizes, self.lstm or 1))
        known = self.trunk in (*CONVOLUTIONAL, MLP, CUSTOM) and self.dtype in ("uint8", "float32")
        if not (plausible and known and 0 < len(self.depths) <= 16):
            raise UsageError(f"{self} is not a network that can be built")
        if self.trunk in CONVOLUTIONAL and not self.spaces.has_images:
            raise UsageError(
                f"--network {self.trunk} needs uint8 [height, width, channel] frames, and the "
                f"environment has {self.spaces}: use {MLP}"
            )
        if (fold := self.space_to_depth) > 1 and (
            len(self.obs_shape) != 3 or any(side % fold for side in self.obs_shape[:2])
        ):
            raise UsageError(
                f"--space_to_depth {fold} needs images whose height and width it divides, and the "
                f"environment has {self.spaces}"
            )
        if self.value_network not in VALUE_NETWORKS:
            raise UsageError(f"value_network must be one of {VALUE_NETWORKS}")
        if len(self.value_support) == 1 or not np.isfinite(self.value_support).all():
            raise UsageError("value_support must be empty, or two or more finite numbers")
        if self.lstm and self.value_network == "separate":
            raise UsageError("--lstm is not allowed with a separate value network")
        if self.normalize_obs and self.dtype == "uint8":
            raise UsageError("--normalize_obs is not allowed for uint8 frames, which need none")

    @classmethod
    def of(cls, config: NetworkConfig, spaces: Spaces, **of_algorithm: Any) -> "NetworkSpec":
        if config.network in CONVOLUTIONAL and spaces.has_channels_first:
            spaces = spaces.with_channels_last()
        return cls(
            trunk=CUSTOM if code_in(config.network) else config.network,
            depths=config.channels,
            latent=MLP_UNITS if config.network == MLP else cls.latent,
            lstm=config.lstm,
            frame_stack=config.frame_stack,
            space_to_depth=config.space_to_depth,
            normalize_obs=config.normalize_obs,
            **of_algorithm,
            **spaces._asdict(),
        )

    def require_spaces(self, spaces: Spaces, path: object) -> None:
        """Refuse an environment that the network stored at `path` was not made for."""
        if self.spaces != spaces and not self.needs_transposed(spaces):
            raise UsageError(f"{path} is for {self.spaces}, but the environment has {spaces}")

    def needs_transposed(self, spaces: Spaces) -> bool:
        """Whether these observations are this network's images with the channels first."""
        is_transposed = spaces.has_channels_first and self.spaces == spaces.with_channels_last()
        return is_transposed and self.trunk in CONVOLUTIONAL

    def is_transposed_input(self, shape: Sequence[int]) -> bool:
        """Whether `shape` is that of the network's input, but with the channels first."""
        fits = (*shape[1:], *shape[:1]) == self.input_shape != tuple(shape)
        return fits and self.trunk in CONVOLUTIONAL

    @property
    def spaces(self) -> Spaces:
        return Spaces(self.obs_shape, self.dtype, self.actions, self.continuous)

    @property
    def value_outputs(self) -> int:
        return len(self.value_support) or 1

    @property
    def input_shape(self) -> tuple[int, ...]:
        *outer, last = self.obs_shape or (1,)
        return (*outer, last * self.frame_stack)[: len(self.obs_shape)]

    @property
    def trunk_input_shape(self) -> tuple[int, ...]:
        """The shape of the network's input after space-to-depth."""
        if (fold := self.space_to_depth) == 1:
            return self.input_shape
        height, width, channels = self.input_shape
        return height // fold, width // fold, channels * fold**2

    def shapes(self) -> Shapes:
        """The shape of every stored array, under baselines' names. A custom trunk's are unknown."""
        trunk = self.impala_shapes() if self.trunk in CONVOLUTIONAL else {}
        if self.trunk == MLP:
            trunk = self.mlp_shapes()
        if self.value_network == "separate":
            trunk |= {VALUE_PREFIX + name: shape for name, shape in trunk.items()}
        return trunk | self.head_shapes() | self.statistics_shapes()

    def impala_shapes(self) -> Shapes:
        """The shapes of the convolutions, then of the dense layer."""
        height, width, channels = self.trunk_input_shape
        kernels: list[tuple[int, ...]] = []
        for depth in self.depths:
            kernels += [(3, 3, channels, depth)]
            kernels += [(3, 3, depth, depth)] * (CONVOLUTIONS_PER_STAGE - 1)
            height, width, channels = -(-height // 2), -(-width // 2), depth
        kernels.append((channels * (1 if self.trunk == IMPOOLA else height * width), self.latent))
        shapes: Shapes = {}
        for index, kernel in enumerate(kernels):
            shapes |= {f"layer_{index}/kernel": kernel, f"layer_{index}/bias": kernel[-1:]}
        return shapes

    def mlp_shapes(self) -> Shapes:
        shapes: Shapes = {}
        for index, inputs in enumerate((math.prod(self.input_shape), self.latent)):
            shapes |= {
                f"mlp_fc{index}/w": (inputs, self.latent),
                f"mlp_fc{index}/b": (self.latent,),
            }
        return shapes

    def head_shapes(self) -> Shapes:
        """The shapes of the LSTM and the heads."""
        shapes: Shapes = {}
        if gates := 4 * self.lstm:
            shapes = {"lstm/wx": (self.latent, gates), "lstm/wh": (self.lstm, gates)}
            shapes["lstm/b"] = (gates,)
        inputs = self.lstm or self.latent
        shapes |= {"pi/w": (inputs, self.actions), "pi/b": (self.actions,)}
        if self.continuous:
            shapes["pi/logstd"] = (self.actions,)
        return shapes | {"vf/w": (inputs, self.value_outputs), "vf/b": (self.value_outputs,)}

    def statistics_shapes(self) -> Shapes:
        shapes = {"obs/mean": self.input_shape, "obs/variance": self.input_shape, "obs/count": ()}
        return shapes if self.normalize_obs else {}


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
