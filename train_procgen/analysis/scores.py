"""Reduces each curve to its final score, aggregates the scores over games, and compares groups."""

import logging
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas
from pandas import DataFrame

from train_procgen.analysis import statistics
from train_procgen.analysis.frame import (
    ABOUT_RUN,
    GAP,
    OVERLAP,
    REPLAYED,
    RUN,
    TEST,
    TRAIN,
    by,
    listed,
)
from train_procgen.analysis.options import SCORE_UPDATES, SPLITS
from train_procgen.analysis.ranges import normalize
from train_procgen.arrays import Array
from train_procgen.errors import UsageError
from train_procgen.settings.spelling import nearest

log = logging.getLogger(__name__)

_SCORING = ["range_low", "range_high", "has_gap"]
_ESTIMATE = ["measure", "value", "low", "high"]


class Results(NamedTuple):
    """What the tables and the comparison figure show. Each frame has a column `split`."""

    scores: DataFrame  # a row per run and split: see `final_scores`
    aggregates: DataFrame  # a row per group, split and measure: a value with its interval
    comparisons: DataFrame  # the same, against a baseline

    def of(self, split: str) -> "Results":
        """The results of one split. Whatever is made from them cannot hold another's numbers."""
        return Results(*(frame[frame.split == split] for frame in self))


def results_of(scores: DataFrame, baseline: str | None) -> Results:
    return Results(scores, _aggregates(scores), _comparisons(scores, baseline))


def final_scores(rows: DataFrame) -> DataFrame:
    """Return a row per run and split, with the score as `value` and as `normalized`.

    A group's runs of a game are scored at their own ends if all are finished, and otherwise at the
    `steps` where the shortest ends. A score that a run does not have is nan. `normalizable` says
    whether all of the group's games have a range.
    `summarized` and `deviation` are for a reported mean: the number of its runs, and their spread.
    """
    ends = last_points(rows)
    seeds = ends.assign(is_whole=ends.finished & (ends.steps == ends.trained_steps))
    seeds = seeds.groupby(["group", "game"])
    steps = ends.steps.where(seeds.is_whole.transform("all"), seeds.steps.transform("min"))
    runs = ends[[*ABOUT_RUN, "measured_by"]].assign(
        steps=steps.astype(int),
        normalizable=ends.range_low.notna().groupby(ends.group).transform("all"),
        summarized=np.nan,
        deviation=np.nan,
    )
    limits = rows.join(runs.set_index(RUN).steps.rename("limit"), on=RUN).limit
    by_curve = in_window(rows[rows.steps <= limits]).groupby([*RUN, "split"], as_index=False)
    measured = by_curve.agg(
        value=("value", lambda values: values.to_numpy().mean()),
        **{
            name: (name, "last")
            for name in (*_SCORING, "source", "evaluation", "protocol", "part", "capped")
        },
    )
    measured["normalized"] = normalize(measured).where(measured.split != OVERLAP)
    measured = (
        pandas.concat([measured, _gaps(measured[measured.has_gap])])
        .drop(columns=_SCORING)
        .dropna(subset="value")
    )
    splits = [split for split in SPLITS if split in {TRAIN, TEST, GAP, *measured.split}]
    scores = runs.merge(DataFrame({"split": splits}), how="cross")
    scores = scores.merge(measured, how="left", on=[*RUN, "split"])
    return scores.assign(normalized=scores.normalized.where(scores.normalizable))


def last_points(rows: DataFrame) -> DataFrame:
    """The last row of each run's training curve, or of another curve if it has none."""
    lasts = rows.groupby([*RUN, "split"]).tail(1)
    is_training = lasts.split.isin([TRAIN, REPLAYED])
    firsts = lasts.assign(later=~is_training).sort_values("later", kind="stable")
    return lasts[lasts.index.isin(firsts.drop_duplicates(RUN).index)]


def in_window(rows: DataFrame) -> DataFrame:
    """The rows that each curve's score is the mean of. A curve that ended long ago has none."""
    rows = rows.assign(curve_end=rows.groupby([*RUN, "split"]).updates.transform("last"))
    is_current = rows.groupby(RUN).curve_end.transform("max") - rows.curve_end < SCORE_UPDATES
    age = (rows.curve_end - rows.updates).round(6)  # updates that stand for steps are fractions
    return rows[is_current & (age < np.where(rows.averaged, 1, SCORE_UPDATES))]


def _gaps(measured: DataFrame) -> DataFrame:
    """Subtract each test score from the training score of the same run and source."""
    same, columns = [*RUN, "source"], ["value", "normalized"]
    test = measured[measured.split == TEST].set_index(same)
    train = measured[measured.split == TRAIN].set_index(same)
    train = train.reindex(test.index)
    gaps = dict((train[columns] - test[columns]).items())
    return test.assign(split=GAP, capped=train.capped + test.capped, **gaps).reset_index()


def by_game(scores: DataFrame, column: str = "value") -> dict[str, Array]:
    """The scores that one group has in one split, as an array per game. An array may be empty."""
    games, values = scores.game.to_numpy(), scores[column].to_numpy()
    return {game: values[(games == game) & ~np.isnan(values)] for game in dict.fromkeys(games)}


def first_method(scores: DataFrame, firsts: Sequence[str]) -> str | None:
    """The group of the sweeps' first method, which is the baseline unless the user names one."""
    its = scores[scores.method.isin(firsts)].dropna(subset="evaluation")
    first = its.evaluation.iloc[0] if len(its) else None  # of the evaluations that are columns
    groups: list[str] = its.group[its.evaluation == first].unique().tolist()
    if len(groups) > 1:
        log.warning(
            f"nothing is compared, because each of {listed(groups)} is a sweep's first method. "
            "Give --baseline one of them"
        )
    return groups[0] if len(groups) == 1 else None


def _aggregates(scores: DataFrame) -> DataFrame:
    """Aggregate over games wherever a group has a normalized score in each of its games."""
    rows: list[tuple[Any, ...]] = []
    for (group, split), its in by(scores, ["group", "split"]).items():
        games = by_game(its, "normalized")
        if all(map(len, games.values())):
            estimates = statistics.aggregates(list(games.values()))
            if split == GAP:  # a gap has no best value to fall short of
                del estimates["optimality gap"]
            if its.summarized.notna().any():  # the others need each run's score
                estimates = {name: estimates[name] for name in ("mean", "median")}
            rows += [(group, list(games), split, name, *e) for name, e in estimates.items()]
    return DataFrame(rows, columns=["group", "games", "split", *_ESTIMATE], dtype=object)


def _comparisons(scores: DataFrame, baseline: str | None) -> DataFrame:
    """Compare each other group with the baseline, on the games that both have scores for."""
    groups = scores.group.unique().tolist()
    if baseline and baseline not in groups:
        hint = nearest(baseline, groups)
        raise UsageError(f"--baseline {baseline} is not one of: {'; '.join(groups)}{hint}")
    summaries = set(scores.group[scores.summarized.notna()])
    if baseline in summaries:
        raise UsageError(f"--baseline {baseline} is not allowed: it has no score for each run")
    parts = by(scores[(scores.split != GAP) & ~scores.group.isin(summaries)], ["group", "split"])
    rows: list[tuple[Any, ...]] = []
    for group, split in (key for key in parts if baseline and key[0] != baseline):
        ours, theirs = (by_game(parts[name, split], "normalized") for name in (group, baseline))
        if games := [game for game in ours if len(ours[game]) and len(theirs.get(game, ()))]:
            found = statistics.compare([ours[g] for g in games], [theirs[g] for g in games])
            rows += [(group, baseline, split, games, name, *e) for name, e in found.items()]
    columns = ["group", "baseline", "split", "games", *_ESTIMATE]
    return DataFrame(rows, columns=columns, dtype=object)
