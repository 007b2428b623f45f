"""Says in words what a table or a figure holds."""

from pandas import DataFrame

from train_procgen.analysis.frame import (
    GAP,
    OTHER,
    OVERLAP,
    REPLAYED,
    REPORTED,
    TEST,
    TRAIN,
    UNSEEN,
    UNSEEN_GAP,
    by,
    listed,
)
from train_procgen.analysis.protocols import describe_protocol

_NEW = "the test levels whose layout no training level has"
_TITLES = {
    TRAIN: "Return on training levels",
    TEST: "Return on test levels",
    GAP: "Generalization gap",
    UNSEEN: f"Return on unseen levels ({_NEW})",
    UNSEEN_GAP: f"Generalization gap to unseen levels ({_NEW})",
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
    sentences += describe_protocol(measured)
    for group, its in by(measured, "group").items():
        if settings := its.set_by_game.iloc[0]:
            sentences.append(f"The settings of {group} differ by game in {settings}.")
    if len(measured) < len(shown):
        sentences.append("Reported scores were measured by others, in their own way.")
    if has_aggregates:
        sentences.append(
            "Aggregates are of normalized returns, with 95% stratified bootstrap intervals."
        )
    return " ".join(sentences)


def name_sources(rows: DataFrame) -> str:
    """Name the source that most groups have, and then the others with their groups."""
    sources = by(rows.drop_duplicates(["group", "source"]), "source")
    usual, *others = sorted(sources, key=lambda source: -len(sources[source]))
    exceptions = "; ".join(f"for {listed(sources[each].group)}, from {each}" for each in others)
    return f"{usual} ({exceptions})" if others else str(usual)
