"""One small interface to a batch of games."""

from collections.abc import Mapping
from typing import Any, Protocol

from train_procgen.arrays import Array
from train_procgen.config.network import Spaces


class Games(Protocol):
    """Games that restart by themselves: after an episode's end, `frames` shows the next one."""

    @property
    def frames(self) -> Array: ...

    @property
    def spaces(self) -> Spaces: ...

    @property
    def cut_short(self) -> Mapping[int, Array]:
        """The final frame of each game that the last step ended by a time limit alone.

        Procgen's time-outs are ordinary ends, as in the original.
        """

    def step(self, actions: Array) -> tuple[Array, Array]:
        """Return each game's reward, and whether its episode ended."""

    def export_state(self) -> Any:
        """Every game in mid-episode, or None if these games cannot be saved."""

    def restore_state(self, state: Any) -> None: ...


class OwnGames(Games, Protocol):
    """Games that were made from settings. `won` and `picture` are about the first of them."""

    def won(self) -> bool | None:
        """Whether the episode that has just ended was won, if the game says."""

    def picture(self) -> Array: ...

    def close(self) -> None: ...
