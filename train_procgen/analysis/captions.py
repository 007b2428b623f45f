"""Says in words what a table or a figure holds."""

from pandas import DataFrame

from train_procgen.analysis.frame import (
    GAP,
    OTHER,
    OVERLAP,
    REPLAYED,
    REPORTED,
    ROLLOUTS,
    TEST,
    TRAIN,
    UNSEEN,
    by,
    listed,
)
from train_procgen.analysis.protocols import describe_protocols
from train_procgen.settings.games import score_range
from train_procgen.settings.kinds import spell

_TITLES = {
    TRAIN: "Return on training levels",
    TEST: "Return on test levels",
    GAP: "Generalization gap",
    UNSEEN: "Return on unseen levels (the test levels whose layout no training level has)",
    OVERLAP: "Share of test episodes whose layout repeats a training level's",
    OTHER: "Return on levels that may have been trained on",
    REPLAYED: "Return on the training levels as level replay chose them, which is biased",
}


def caption_of(scores: DataFrame, *, has_aggregates: bool) -> str:
    """The caption of a table of these scores, which are of one split."""
    title, shown = _TITLES[scores.split.iloc[0]], scores.dropna(subset="value")
    measured = shown[shown.source != REPORTED]
    sources = name_sources(measured if len(measured) else shown)
    sentences = [f"{title}, from {sources}: the mean ± the standard deviation over runs."]
    sentences += describe_protocols(measured)
    if (measured.source[measured.trained_steps.notna()] == ROLLOUTS).any():
        sentences.append("Returns from the logs lag behind the weights, and favour short episodes.")
    for group, its in by(measured, "group").items():
        if settings := its.set_by_game.iloc[0]:
            sentences.append(f"The settings of {group} differ by game in {settings}.")
    if len(measured) < len(shown):
        sentences.append("Reported scores were measured by others, in their own way.")
    if len(shipped := shown.group[(shown.source == REPORTED) & shown.steps.notna()]):
        sentences.append(
            f"The scores of {listed(shipped)} are those that Agarwal et al. collected for rliable, "
            "and can differ from the table in a method's own paper."
        )
    if has_aggregates:
        sentences.append(
            "Aggregates are of normalized returns, with 95% stratified bootstrap intervals."
        )
        for row in shown.dropna(subset="range_low").drop_duplicates("scoring_game").itertuples():
            if (row.range_low, row.range_high) != score_range(row.scoring_game, row.scoring_mode):
                ends = f"{spell(row.range_low)} to {spell(row.range_high)}"
                sentences.append(f"The range of {row.scoring_game} is {ends}.")
    return " ".join(sentences)


def name_sources(rows: DataFrame) -> str:
    """Name the source that most groups have, and then the others with their groups."""
    sources = by(rows.drop_duplicates(["group", "source"]), "source")
    usual, *others = sorted(sources, key=lambda source: -len(sources[source]))
    exceptions = "; ".join(f"for {listed(sources[each].group)}, from {each}" for each in others)
    return f"{usual} ({exceptions})" if others else str(usual)
