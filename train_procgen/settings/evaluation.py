"""The options of `evaluate`, `dropout` and `render`."""

import math
from dataclasses import dataclass

from train_procgen.errors import UsageError
from train_procgen.settings.algorithm import ADDON, DROP_RATE
from train_procgen.settings.environment import LEVEL
from train_procgen.settings.kinds import Choice, Listed, Location, Pattern, Several, Switch, Whole
from train_procgen.settings.options import Options, option
from train_procgen.settings.training import EPISODES, SEED
from train_procgen.settings.user_code import ChoiceOrFunction

STEP_CAP = 10_000


@dataclass(frozen=True, kw_only=True)
class AgentConfig(Options):
    """The agent."""

    checkpoint: str = option(
        "latest", Choice(("latest", "best", "all")), "which of a run folder's checkpoints"
    )
    seed: int = option(0, SEED, "fixes the choice of levels and the sampled actions")
    deterministic: bool = option(
        False, Switch(), "take the likeliest action; the paper samples, which is the default"
    )
    max_steps: int | None = option(
        None,
        Whole(),
        f"cut each episode off after this many steps (default: {STEP_CAP:,} if the environment "
        "has no time limit)",
    )
    network: str | None = option(
        None, ChoiceOrFunction(()), "your own network's function, if the agent was trained with one"
    )
    addon: tuple[str, ...] | None = option(
        None,
        Listed(ADDON, repeatable=True),
        "add-ons whose wrappers to play in; their options are the run's",
    )


@dataclass(frozen=True, kw_only=True)
class EvaluateConfig(Options):
    """The evaluation."""

    episodes: int = option(1000, EPISODES, "episodes per range of levels")
    json: str | None = option(None, Location(), "write the results to this file")
    csv: str | None = option(None, Location(), "write a row per episode to this file")
    store: bool = option(False, Switch(), "keep the scores in each run folder, for graph")
    trajectories: str | None = option(
        None, Location(), "write each episode's steps to a file in this new or empty folder"
    )


@dataclass(frozen=True, kw_only=True)
class DropoutConfig(Options):
    """The comparison."""

    rates: tuple[float, ...] | None = option(
        None,
        Several(DROP_RATE),
        "shares DROPPED, not kept as in TensorFlow 1 (default: the run's rate, or 0.1)",
    )
    samples: int = option(10, Whole(2, 256), "masks to average over")
    episodes: int = option(100, EPISODES, "episodes per row")
    json: str | None = option(None, Location(), "write the results to this file")
    plot: str | None = option(None, Location((".png", ".pdf", ".svg")), "draw them in this file")


@dataclass(frozen=True, kw_only=True)
class RenderConfig(Options):
    """The video."""

    output: str = option("agent.mp4", Location((".mp4", ".gif")), "the file to write")
    level: int | None = option(None, LEVEL, "play this level (default: some of the run's levels)")
    levels: tuple[int, ...] | None = option(None, Listed(LEVEL), "play these levels in turn")
    episodes: int = option(1, Whole(1, 10_000), "episodes, one after another; of each given level")
    of_episodes: int = option(
        EvaluateConfig.episodes,
        EPISODES,
        "given levels are played as evaluate plays them with this --episodes",
    )
    frames: str | None = option(
        None, Location(), "write PNG frames to this new or empty folder; --output adds the video"
    )
    grid: str | None = option(
        None,
        Pattern(r"[1-8]x[1-8]", "ROWSxCOLUMNS", "rows and columns from 1 to 8, as in 2x3"),
        "play levels side by side, without the panel",
    )
    plain: bool = option(False, Switch(), "show only the game")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.grid and self.episodes > 1:
            raise UsageError(
                f"--episodes {self.episodes} is not allowed with --grid, which plays one per cell"
            )
        if self.level is not None and self.levels:
            raise UsageError("--level and --levels both choose the levels: give one of them")
        if self.grid and 1 < len(self.chosen_levels) != (cells := math.prod(self.cells)):
            raise UsageError(f"--grid {self.grid} needs one level or {cells}, one for each cell")

    @property
    def chosen_levels(self) -> tuple[int, ...]:
        return self.levels or (() if self.level is None else (self.level,))

    @property
    def cells(self) -> tuple[int, int]:
        rows, columns = map(int, (self.grid or "1x1").split("x"))
        return rows, columns
