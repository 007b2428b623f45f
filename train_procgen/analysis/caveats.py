"""Warns of whatever makes two numbers in the table less comparable than they look."""

import logging

from pandas import DataFrame

from train_procgen.analysis.captions import name_sources
from train_procgen.analysis.frame import REPORTED, TEST, by
from train_procgen.analysis.scores import last_points

log = logging.getLogger(__name__)


def warn_of_caveats(scored: DataFrame, scores: DataFrame) -> None:
    """`scored` are the measurements that were chosen, and `scores` their scores."""
    ends = last_points(scored)
    for group in by(ends[~ends.finished | (ends.steps < ends.trained_steps)], "group"):
        _warn_of_short_runs(ends[ends.group == group])
    for name, tests in by(scores[scores.split == TEST], "group").items():
        if 0 < (count := tests.value.count()) < len(tests):
            log.warning(f"only {count} of the {len(tests)} runs of {name} have a test score")
    _warn_of_other_games(scores)
    _warn_of_other_steps(scores.dropna(subset="steps"))
    _warn_of_other_levels(scores)
    _warn_of_other_sources(scores[scores.measured_by != REPORTED])


def _warn_of_short_runs(ends: DataFrame) -> None:
    uneven = [game for game in by(ends, "game").values() if game.steps.nunique() > 1]
    if uneven:
        shortest = uneven[0].loc[uneven[0].steps.idxmin()]
        more = f". The same goes for {len(uneven) - 1} other game(s)" if len(uneven) > 1 else ""
        log.warning(
            f"{shortest.run} ends at {shortest.steps:,.0f} steps, before the other runs of its "
            f"group, so the group's mean curve and its scores end there too{more}"
        )


def _warn_of_other_games(scores: DataFrame) -> None:
    games = {name: set(its.game) for name, its in by(scores[scores.normalizable], "group").items()}
    games = {name: its for name, its in games.items() if len(its) > 1}  # those with aggregates
    if len(set(map(frozenset, games.values()))) > 1:
        lacking = {name: sorted(set().union(*games.values()) - its) for name, its in games.items()}
        listed = "; ".join(f"{name} lacks {', '.join(its)}" for name, its in lacking.items() if its)
        log.warning(f"the aggregates are over different games, so do not compare them: {listed}")


def _warn_of_other_steps(scores: DataFrame) -> None:
    for game, its in by(scores, "game").items():
        if (fewest := its.steps.min()) < 0.99 * (most := its.steps.max()):
            # --max_steps moves neither a reported score, nor OpenAI's to a step that they lack.
            fixed = its.steps[its.published | (its.measured_by == REPORTED)]
            can_line_up = (fixed <= fewest).all()
            advice = f"--max_steps {fewest:.0f} lines them up" if can_line_up else ""
            log.warning(
                f"on {game}, the runs are scored at {fewest:,.0f} to {most:,.0f} steps. "
                f"{advice or 'Do not compare them'}"
            )
            return


def _warn_of_other_levels(scores: DataFrame) -> None:
    labelled = scores[scores.method.notna()]
    for column, setting in (("scoring_mode", "distribution_mode"), ("num_levels", "num_levels")):
        if labelled[column].nunique() > 1:
            groups = dict(zip(labelled[column], labelled.group, strict=True))
            listed = "; ".join(f"{group} has {value}" for value, group in groups.items())
            log.warning(f"the methods differ in {setting}: {listed}")


def _warn_of_other_sources(scores: DataFrame) -> None:
    if scores.measured_by.nunique() > 1:
        sources = name_sources(scores.assign(source=scores.measured_by))
        log.warning(f"the scores are measured in different ways: they are from {sources}")
