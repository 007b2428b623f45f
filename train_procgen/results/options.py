"""The options of the graph command."""

from dataclasses import dataclass

from train_procgen.config import games
from train_procgen.config.kinds import Choice, Location, Switch, Whole
from train_procgen.config.options import Options, option
from train_procgen.config.user_code import GameName

SCORE_UPDATES = 10  # a score is the mean return of this many updates


@dataclass(frozen=True, kw_only=True)
class GraphConfig(Options):
    """The figure and the table."""

    output: str = option("curves.png", Location((".png", ".pdf", ".svg")), "the figure's file")
    published: bool = option(False, Switch(), "add OpenAI's results for the same experiment")
    normalize_and_reduce: bool = option(
        False, Switch(), "draw the mean normalised return over the games, in one panel"
    )
    smoothing: int = option(SCORE_UPDATES, Whole(), "updates that each drawn point averages")
    max_steps: int | None = option(None, Whole(), "end curves and table at this many steps")
    csv: str | None = option(None, Location(), "write the table to this file")
    json: str | None = option(None, Location(), "write the table to this file")


@dataclass(frozen=True, kw_only=True)
class ForeignConfig(Options):
    """Facts about other programs' logs, which do not record them."""

    env_name: str | None = option(None, GameName(), "their game")
    learners: int | None = option(None, Whole(), "the ranks that learned in each (default: 1)")
    distribution_mode: str | None = option(
        None,
        Choice(tuple(games.GAMES_BY_MODE)),
        "their mode; with no PATH, that of OpenAI's results (default there: easy)",
    )
    restrict_training_set: bool = option(
        False,
        Switch(),
        "they trained on the paper's 200 easy or 500 hard levels, which a test log implies; with "
        "no PATH, show that experiment of OpenAI's",
    )
