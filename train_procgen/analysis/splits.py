"""Chooses the split of the table. No split ever stands in for another that was asked for."""

import logging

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
    listed,
    name_runs,
)
from train_procgen.analysis.options import GraphConfig
from train_procgen.errors import UsageError

log = logging.getLogger(__name__)

_OF_LAYOUTS = (UNSEEN, OVERLAP)
_NEW_LAYOUTS = "Run evaluate --store, which tells new layouts from those of the training levels"
_CURES = {
    TRAIN: "Run evaluate --store on the run's own levels, or train with --eval_interval",
    TEST: "To get test scores, train on a limited number of levels. Then run evaluate --store, or "
    "train with test workers or --eval_interval",
    GAP: "A gap needs a training and a test score from one source, such as evaluate --store. There "
    "is none with use_sequential_levels, or with an option that changes the levels",
    UNSEEN: _NEW_LAYOUTS,
    OVERLAP: _NEW_LAYOUTS,
    OTHER: "Only levels that may have been trained on have one",
    REPLAYED: "Only the logs of level replay have one",
}


def choose_splits(scores: DataFrame, config: GraphConfig, *, for_paper: bool) -> list[str]:
    """The splits to tabulate. There are several only if no one split has a score of every run."""
    present = set(scores.dropna(subset="value").split)
    present_in_order = [split for split in (TEST, TRAIN, OTHER, REPLAYED) if split in present]
    complete = [split for split in present_in_order if not _lacking(scores, split)]
    if split := config.split or (TEST if for_paper else None):
        is_ours = ~scores.published & (scores.measured_by != REPORTED)
        if lacking := _lacking(scores[is_ours], split):
            advice = _CURES[split]
            if config.max_steps:
                advice += ". With --max_steps, run evaluate --store --checkpoint all"
            if complete and not config.split:
                advice += f". For a table of other returns, give --split {complete[0]}"
            raise UsageError(f"there is no {split} score of {name_runs(lacking)}. {advice}")
        if _lacking(scores, split):
            others = scores.group[(scores.split == split) & scores.value.isna() & ~is_ours]
            raise UsageError(
                f"there is no {split} score of {listed(others) if len(others) else 'any run'}. "
                "Choose another --split, or leave out --published or --reported"
            )
        return [split]
    if not present_in_order:
        raise UsageError("no run has a final score")
    if TEST in present and (lacking := _lacking(scores, TEST)):
        log.warning(f"there is no test score of {name_runs(lacking)}")
    return complete[:1] or present_in_order


def _lacking(scores: DataFrame, split: str) -> list[str]:
    """The runs that have no score in this split."""
    its = scores[scores.split == split]
    if its.value.isna().all():
        return list(scores.run.unique())
    if split in _OF_LAYOUTS:  # a game whose layouts cannot be compared has an empty row
        its = its[its.groupby("game").value.transform("count") > 0]
    return list(its.run[its.value.isna()].unique())
