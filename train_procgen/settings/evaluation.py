"""The options of `evaluate`, `dropout`, `render` and `collect`."""

import math
from dataclasses import dataclass

from train_procgen.errors import UsageError
from train_procgen.settings.environment import LEVEL
from train_procgen.settings.kinds import (
    Choice,
    Listed,
    Location,
    Pattern,
    Real,
    Several,
    Switch,
    Whole,
)
from train_procgen.settings.options import Options, option
from train_procgen.settings.training import ACCEPT_CODE_CHANGE, ADDON, DROP_RATE, EPISODES, SEED
from train_procgen.settings.user_code import ChoiceOrFunction

STEP_CAP = 10_000
DEFAULT_NAME = "default"  # of a stored evaluation
EVALUATION_NAME = Pattern(r"[\w.+-]{1,50}", "NAME", "up to 50 letters, digits and _ . + -")


@dataclass(frozen=True, kw_only=True)
class AgentConfig(Options):
    """The agent."""

    checkpoint: str = option(
        "latest", Choice(("latest", "best", "all")), "the checkpoints to take from a run folder"
    )
    seed: int = option(0, SEED, "the seed for choosing levels and sampling actions")
    deterministic: bool = option(
        False,
        Switch(),
        "take the most likely action, where the default samples one as the paper does",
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
        "add-ons whose environment wrappers apply; their options default to the run's",
    )
    accept_code_change: bool = option(False, Switch(), ACCEPT_CODE_CHANGE)


@dataclass(frozen=True, kw_only=True)
class EvaluateConfig(Options):
    """The evaluation."""

    episodes: int = option(
        1000, EPISODES, "episodes on the training levels, and as many on the test levels"
    )
    json: str | None = option(None, Location(), "write the results to this file")
    csv: str | None = option(None, Location(), "write a row per episode to this file")
    store: bool = option(
        False, Switch(), "save the scores in each run folder, where graph finds them"
    )
    name: str = option(
        DEFAULT_NAME,
        EVALUATION_NAME,
        "with --store, the name by which graph --evaluation finds them",
    )
    replace: bool = option(
        False, Switch(), "with --store, replace scores of that name that have another protocol"
    )
    levels: tuple[int, ...] | None = option(
        None, Listed(LEVEL), "play only these levels, and share the episodes among them"
    )
    trajectories: str | None = option(
        None, Location(), "write each episode's steps to a file in this new or empty folder"
    )


@dataclass(frozen=True, kw_only=True)
class DropoutConfig(Options):
    """The comparison."""

    rates: tuple[float, ...] | None = option(
        None,
        Several(DROP_RATE),
        "dropout rates: the shares DROPPED, not KEPT as in TensorFlow 1 (default: the run's rate, "
        "or 0.1)",
    )
    samples: int = option(10, Whole(2, 256), "the number of dropout masks to average over")
    episodes: int = option(100, EPISODES, "episodes for each row of the comparison")
    json: str | None = option(None, Location(), "write the results to this file")
    plot: str | None = option(
        None, Location((".png", ".pdf", ".svg")), "plot the results in this file"
    )


@dataclass(frozen=True, kw_only=True)
class RenderConfig(Options):
    """The video."""

    output: str = option("agent.mp4", Location((".mp4", ".gif")), "the file to write")
    level: int | None = option(None, LEVEL, "play this level (default: some of the run's levels)")
    levels: tuple[int, ...] | None = option(None, Listed(LEVEL), "play these levels in turn")
    episodes: int = option(
        1, Whole(1, 10_000), "the number of episodes, or of episodes on each given level"
    )
    of_episodes: int = option(
        EvaluateConfig.episodes,
        EPISODES,
        "play the given levels exactly as evaluate does when its --episodes is this number",
    )
    frames: str | None = option(
        None,
        Location(),
        "write PNG frames to this new or empty folder, and a video only with --output",
    )
    grid: str | None = option(
        None,
        Pattern(r"[1-8]x[1-8]", "ROWSxCOLUMNS", "rows and columns from 1 to 8, as in 2x3"),
        "play levels side by side, without the panel; or with several runs, one in each cell",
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


@dataclass(frozen=True, kw_only=True)
class CollectConfig(Options):
    """The dataset."""

    steps: int | None = option(
        None, Whole(), "collect whole episodes until they have this many steps"
    )
    output: str | None = option(None, Location(), "the dataset's folder")
    epsilon: float = option(0.0, Real(0, 1), "the probability of a uniformly random action")
    levels: tuple[int, ...] | None = option(None, Listed(LEVEL), "play only these levels")
