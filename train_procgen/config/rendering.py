"""The options of a video."""

from dataclasses import dataclass

from train_procgen.config.environment import LEVEL
from train_procgen.config.kinds import Location, Pattern, Switch, Whole
from train_procgen.config.options import Options, option
from train_procgen.errors import UsageError


@dataclass(frozen=True, kw_only=True)
class RenderConfig(Options):
    """The video."""

    output: str = option("agent.mp4", Location((".mp4", ".gif")), "the file to write")
    level: int | None = option(None, LEVEL, "play this level (default: some of the run's levels)")
    episodes: int = option(1, Whole(1, 10_000), "episodes, one after another")
    grid: str | None = option(
        None,
        Pattern(r"[1-8]x[1-8]", "ROWSxCOLUMNS", "rows and columns from 1 to 8, as in 2x3"),
        "play levels side by side, without the panel",
    )
    plain: bool = option(False, Switch(), "show only the game")
    max_steps: int | None = option(None, Whole(), "cut each episode off after this many frames")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.grid and self.episodes > 1:
            raise UsageError(
                f"--episodes {self.episodes} is not allowed with --grid, which plays one per cell"
            )

    @property
    def cells(self) -> tuple[int, int]:
        rows, columns = map(int, (self.grid or "1x1").split("x"))
        return rows, columns
