"""The options of the graph command."""

from dataclasses import dataclass

from train_procgen.errors import UsageError
from train_procgen.settings import games
from train_procgen.settings.evaluation import DEFAULT_NAME, EVALUATION_NAME
from train_procgen.settings.kinds import Choice, Location, Pattern, Repeated, Several, Switch, Whole
from train_procgen.settings.options import Options, option
from train_procgen.settings.training import LABEL
from train_procgen.settings.user_code import GameName

# frame.py says what each split is. This module is imported without pandas, which is slow to load.
SPLITS = ("train", "test", "gap", "unseen", "overlap", "other", "replayed")
SCORE_UPDATES = 10  # a score is the mean return of this many updates
_FIGURE = Location((".png", ".pdf", ".svg"))
_COLUMN = Pattern(r".*\S.*", "NAME", "a column's name")
_LOG = Pattern(r".*\S.*", "PATTERN", "a file's name, in which * is any text")
_REPORTED = Pattern(r".*\S.*", "NAME|PATH", "a method's name or a CSV file")
_GROUP = Pattern(rf"{LABEL.expression}=.+", "NAME=PATTERN", "a name, = and part of a path")


@dataclass(frozen=True, kw_only=True)
class GraphConfig(Options):
    """What to show."""

    published: bool = option(False, Switch(), "add OpenAI's results for the same mode and levels")
    published_steps: int | None = option(
        None, Whole(), "end OpenAI's results at this many steps, and not where your runs end"
    )
    reported: tuple[str, ...] | None = option(
        None,
        Several(_REPORTED),
        "add the scores that papers report: PPO, PPG, IDAAC, PLR, UCB-DrAC, MixReg or a CSV file",
    )
    evaluation: tuple[str, ...] | None = option(
        None,
        Several(EVALUATION_NAME),
        f"use the stored evaluations of these names, with a column each (default: {DEFAULT_NAME})",
    )
    source: str = option(
        "auto",
        Choice(("auto", "logs", "evaluations")),
        "where the scores come from; auto takes the evaluations of the last updates, and on the "
        "screen the logs if a run lacks one; evaluations also accepts earlier updates",
    )
    split: str | None = option(
        None,
        Choice(SPLITS),
        "the table to make; unseen is the test levels with new layouts (default: test, and on the "
        "screen train if a run has no test score)",
    )
    baseline: str | None = option(
        None, LABEL, "the method to compare the others with (default: a sweep's first method)"
    )
    ranges: str | None = option(
        None, Location(), "a CSV file of game, low and high: the returns that normalize to 0 and 1"
    )
    column: str | None = option(None, _COLUMN, "draw this column of the logs instead of the return")
    normalize_and_reduce: bool = option(
        False, Switch(), "draw the mean normalized return over all games, in one panel"
    )
    smoothing: int = option(SCORE_UPDATES, Whole(), "number of updates averaged in a drawn point")
    max_steps: int | None = option(None, Whole(), "end the curves and scores at this many steps")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.column and self.normalize_and_reduce:
            raise UsageError(
                "--normalize_and_reduce draws returns, so it cannot be used with --column"
            )
        if self.published_steps and not self.published:
            raise UsageError("--published_steps has no effect without --published")
        if self.evaluation and self.source == "logs":
            raise UsageError("--evaluation and --source logs both choose the scores: give one")


@dataclass(frozen=True, kw_only=True)
class OutputConfig(Options):
    """The files to write."""

    output: str = option("curves.png", _FIGURE, "figure of the learning curves")
    comparison: str | None = option(
        None, _FIGURE, "figure of the aggregates' intervals and the performance profiles"
    )
    latex: str | None = option(None, Location(), "table of games by methods, in LaTeX")
    markdown: str | None = option(None, Location(), "table of games by methods, in Markdown")
    csv: str | None = option(None, Location(), "scores, with a row per method and game")
    json: str | None = option(None, Location(), "scores, aggregates and comparisons")
    seeds_csv: str | None = option(None, Location(), "scores, with a row per run")


@dataclass(frozen=True, kw_only=True)
class ReadingConfig(Options):
    """How to read the logs. All options but --group describe other programs' logs."""

    group: tuple[str, ...] | None = option(
        None,
        Repeated(_GROUP),
        "average the runs whose paths contain PATTERN (* is any text) as NAME; repeatable",
    )
    env_name: str | None = option(
        None, GameName(), "the game of logs that record none (default: a game named in the path)"
    )
    learners: int | None = option(None, Whole(), "number of ranks that trained (default: 1)")
    distribution_mode: str | None = option(
        None,
        Choice(tuple(games.GAMES_BY_MODE)),
        "the distribution mode; with no PATH, the mode of OpenAI's results (default there: easy)",
    )
    num_levels: int | None = option(None, Whole(0), "number of training levels; 0 is unlimited")
    restrict_training_set: bool = option(
        False,
        Switch(),
        "the runs trained on the paper's 200 easy or 500 hard levels; with no PATH, show "
        "OpenAI's results on those levels",
    )
    train_log: str | None = option(
        None, _LOG, "the name of the training logs, in which * is the name of the run"
    )
    test_log: str | None = option(None, _LOG, "the name of the test logs, as for --train_log")
    train_column: tuple[str, ...] | None = option(
        None, Repeated(_COLUMN), "column of the training return (default: eprewmean); repeatable"
    )
    test_column: tuple[str, ...] | None = option(
        None, Repeated(_COLUMN), "column of the test return (default: eval_eprewmean); repeatable"
    )
    steps_column: tuple[str, ...] | None = option(
        None, Repeated(_COLUMN), "column of the steps (default: misc/total_timesteps); repeatable"
    )
    steps_per_row: int | None = option(
        None, Whole(), "steps between two rows, for logs that have no column of steps"
    )
