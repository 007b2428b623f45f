"""The options of the graph command."""

from dataclasses import dataclass

from train_procgen.settings import games
from train_procgen.settings.kinds import Choice, Location, Pattern, Repeated, Switch, Whole
from train_procgen.settings.options import Options, option
from train_procgen.settings.training import LABEL
from train_procgen.settings.user_code import GameName

SCORE_UPDATES = 10  # a score is the mean return of this many updates
_FIGURE = Location((".png", ".pdf", ".svg"))
_COLUMN = Pattern(r".*\S.*", "NAME", "a column's name")
_GROUP = Pattern(rf"{LABEL.expression}=.+", "NAME=PATTERN", "a name, = and part of a path")


@dataclass(frozen=True, kw_only=True)
class GraphConfig(Options):
    """What to show."""

    published: bool = option(False, Switch(), "add OpenAI's results for the same experiment")
    source: str = option(
        "auto",
        Choice(("auto", "logs", "evaluations")),
        "where scores come from; auto is the stored evaluations if all runs have them",
    )
    split: str | None = option(
        None,
        Choice(("train", "test", "gap")),
        "show only this (default: all, and test in --latex, --markdown and --comparison)",
    )
    baseline: str | None = option(
        None, LABEL, "compare the other methods with this one (default: a sweep's first)"
    )
    column: str | None = option(None, _COLUMN, "draw this column of the logs, and not the return")
    normalize_and_reduce: bool = option(
        False, Switch(), "draw the mean normalised return over the games, in one panel"
    )
    smoothing: int = option(SCORE_UPDATES, Whole(), "updates that each drawn point averages")
    max_steps: int | None = option(None, Whole(), "end curves and table at this many steps")


@dataclass(frozen=True, kw_only=True)
class OutputConfig(Options):
    """The files to write."""

    output: str = option("curves.png", _FIGURE, "the learning curves")
    comparison: str | None = option(None, _FIGURE, "the aggregates' intervals, and the profiles")
    latex: str | None = option(None, Location(), "the table of games and methods")
    markdown: str | None = option(None, Location(), "the same table")
    csv: str | None = option(None, Location(), "the scores, a row per method and game")
    json: str | None = option(None, Location(), "the same, all aggregates and the comparisons")
    seeds_csv: str | None = option(None, Location(), "the scores, a row per run")


@dataclass(frozen=True, kw_only=True)
class ReadingConfig(Options):
    """How to read the logs. All but --group are for other programs', and win over their paths."""

    group: tuple[str, ...] | None = option(
        None,
        Repeated(_GROUP),
        "the runs whose paths contain PATTERN, where * is any text, are seeds of NAME; repeatable",
    )
    env_name: str | None = option(None, GameName(), "their game")
    learners: int | None = option(None, Whole(), "the ranks that learned in each (default: 1)")
    distribution_mode: str | None = option(
        None,
        Choice(tuple(games.GAMES_BY_MODE)),
        "their mode; with no PATH, that of OpenAI's results (default there: easy)",
    )
    num_levels: int | None = option(None, Whole(0), "their training levels; 0 is unlimited")
    restrict_training_set: bool = option(
        False,
        Switch(),
        "they trained on the paper's 200 easy or 500 hard levels, which a test log implies; with "
        "no PATH, show that experiment of OpenAI's",
    )
    train_column: tuple[str, ...] | None = option(
        None, Repeated(_COLUMN), "their return (default: eprewmean); repeat it if files differ"
    )
    test_column: tuple[str, ...] | None = option(
        None, Repeated(_COLUMN), "their test return (default: eval_eprewmean); repeatable"
    )
    steps_column: tuple[str, ...] | None = option(
        None, Repeated(_COLUMN), "their steps (default: misc/total_timesteps); repeatable"
    )
    steps_per_row: int | None = option(None, Whole(), "for logs that have no column of steps")
