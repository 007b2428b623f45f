"""The options of the commands that play a stored agent."""

from dataclasses import dataclass

from train_procgen.config.algorithm import DROP_RATE
from train_procgen.config.kinds import Choice, Location, Several, Switch, Whole
from train_procgen.config.names import ChoiceOrFunction
from train_procgen.config.options import Options, option
from train_procgen.config.training import EPISODES, SEED


@dataclass(frozen=True, kw_only=True)
class PlayConfig(Options):
    """The agent."""

    checkpoint: str = option(
        "latest", Choice(("latest", "best", "all")), "which of a run folder's checkpoints"
    )
    seed: int = option(0, SEED, "fixes the choice of levels and the sampled actions")
    deterministic: bool = option(
        False, Switch(), "take the likeliest action; the paper samples, which is the default"
    )
    network: str | None = option(
        None, ChoiceOrFunction(()), "your own network's function, if the agent was trained with one"
    )


@dataclass(frozen=True, kw_only=True)
class EvaluateConfig(Options):
    """The evaluation."""

    episodes: int = option(1000, EPISODES, "episodes per range of levels")
    json: str | None = option(None, Location(), "write the results to this file")
    csv: str | None = option(None, Location(), "write a row per episode to this file")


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
