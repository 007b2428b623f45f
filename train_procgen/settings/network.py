"""The options that shape the network, and the description of an environment's spaces."""

import inspect
from dataclasses import dataclass
from typing import NamedTuple

from train_procgen.errors import UsageError
from train_procgen.settings.games import ACTION_NAMES, FRAME_SHAPE
from train_procgen.settings.kinds import Listed, Truth, Whole
from train_procgen.settings.options import Options, option
from train_procgen.settings.user_code import ChoiceOrFunction, Function, UserCode, code_in

IMPALA, IMPOOLA, MLP = "impala", "impoola", "mlp"
CONVOLUTIONAL = (IMPALA, IMPOOLA)
DEPTHS = (16, 32, 32)
_MOST_STAGES, _MOST_CHANNELS = 16, 4096


class Spaces(NamedTuple):
    """An environment's observation and action spaces. The defaults are Procgen's."""

    obs_shape: tuple[int, ...] = FRAME_SHAPE
    dtype: str = "uint8"  # or float32
    actions: int = len(ACTION_NAMES)  # how many there are or, if `continuous`, their dimensions
    continuous: bool = False

    @property
    def has_images(self) -> bool:
        return self.dtype == "uint8" and len(self.obs_shape) == 3

    @property
    def has_channels_first(self) -> bool:
        """Whether the images are [channel, height, width], as Atari's stacks of (4, 84, 84) are."""
        if not self.has_images:
            return False
        first, *sides = self.obs_shape
        return first < min(sides) > 4 and (sides[0] == sides[1] or min(sides) >= 32)

    def with_channels_last(self) -> "Spaces":
        return self._replace(obs_shape=(*self.obs_shape[1:], self.obs_shape[0]))

    def __str__(self) -> str:
        actions = "action dimension(s)" if self.continuous else "actions"
        return f"{self.dtype} observations of {self.obs_shape} and {self.actions} {actions}"


@dataclass(frozen=True, kw_only=True)
class NetworkConfig(Options):
    """The network."""

    network: str = option(
        IMPALA,
        ChoiceOrFunction((*CONVOLUTIONAL, MLP)),
        "the network's trunk, or your own function that returns a Keras layer; the default is "
        "mlp if the observations are not images",
    )
    depths: tuple[int, ...] = option(
        DEPTHS, Listed(Whole()), "the channels of each of IMPALA's stages"
    )
    width: int = option(1, Whole(), "multiply all depths by this factor")
    lstm: int = option(0, Whole(0, 4096), "the units of an LSTM after the trunk; 0 is none")
    frame_stack: int = option(1, Whole(1, 64), "how many of the last frames the network sees")
    space_to_depth: int = option(
        1,
        Whole(1, 8),
        "fold each N x N square of pixels into channels before the trunk; 2 loses no pixel, and "
        "takes under a third of the arithmetic",
    )
    normalize_obs: bool = option(
        False, Truth(), "normalize observations that are not images by their running statistics"
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        flags = self._depth_flags
        if len(self.depths) > _MOST_STAGES or max(self.channels) > _MOST_CHANNELS:
            raise UsageError(
                f"{flags} is not allowed: use at most {_MOST_STAGES} stages of at most "
                f"{_MOST_CHANNELS} channels"
            )
        if self.network == MLP and self.space_to_depth > 1:
            raise UsageError(f"--space_to_depth is for convolutions, not for --network {MLP}")
        if self.network == MLP and self.channels != DEPTHS:
            raise UsageError(f"{flags} is for impala or impoola, not for --network {self.network}")

    @property
    def channels(self) -> tuple[int, ...]:
        return tuple(depth * self.width for depth in self.depths)

    def require_depths_taken(self, code: UserCode) -> None:
        """Refuse depths that the user's trunk cannot take. Default depths import nothing."""
        if code_in(self.network) and self.channels != DEPTHS and not takes_depths(code.trunk):
            raise UsageError(
                f"{self._depth_flags} would have no effect on --network {self.network}: give that "
                "function one argument, named `depths` and without a default"
            )

    @property
    def _depth_flags(self) -> str:
        return f"--depths {' '.join(map(str, self.depths))} with --width {self.width}"


def takes_depths(trunk: Function | None) -> bool:
    """Whether `depths` is the one argument that a trunk function needs.

    An argument with a default does not count: the run's depths would silently replace that default.
    """
    try:
        signature = inspect.signature(trunk)  # type: ignore[arg-type]
        signature.bind(depths=DEPTHS)
    except (TypeError, ValueError):  # some built-in functions have no signature
        return False
    parameter = signature.parameters.get("depths")
    return parameter is not None and parameter.default is parameter.empty
