"""Each run's final scores, their aggregates over games, and comparisons with a baseline."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from train_procgen.analysis.groups import Group
from train_procgen.analysis.options import SCORE_UPDATES
from train_procgen.analysis.series import GAP, PAIRED, TEST, TRAIN, Run
from train_procgen.analysis.statistics import Estimate, aggregates, compare
from train_procgen.arrays import Array

Row = dict[str, Any]
SPLITS = (TRAIN, TEST, GAP)
COMPARISONS = ("IQM difference", "probability of improvement")


class Scores:
    """A group's scores. All runs of a game are scored at the step where the shortest ends."""

    def __init__(self, group: Group) -> None:
        self.group, self.label = group, group.label
        self.steps = {game: min(run.end for run in runs) for game, runs in group.runs.items()}
        self._raw = {
            game: {
                split: np.array([_score(run, split, self.steps[game]) for run in runs])
                for split in (TRAIN, TEST, PAIRED)
            }
            for game, runs in group.runs.items()
        }

    def of_runs(self, game: str, split: str, *, normalised: bool = False) -> Array:
        """Each run's score, or nan if it has none."""
        if split == GAP:
            paired, test = (self.of_runs(game, s, normalised=normalised) for s in (PAIRED, TEST))
            return paired - test
        scores: Array = self._raw[game][split]
        return np.asarray(self.group.normalise(game, scores)) if normalised else scores

    def known(self, game: str, split: str, *, normalised: bool = False) -> Array:
        scores = (
            self.of_runs(game, split, normalised=normalised) if game in self._raw else np.zeros(0)
        )
        result: Array = scores[np.isfinite(scores)]
        return result

    def has(self, split: str) -> bool:
        return any(len(self.known(game, split)) for game in self.steps)

    def normalised(self, split: str, games: Sequence[str] = ()) -> list[Array] | None:
        """An array per game, or None unless all of them have scores that can be normalised."""
        if not self.group.can_normalise():
            return None
        arrays = [self.known(game, split, normalised=True) for game in games or self.steps]
        return arrays if all(map(len, arrays)) else None

    @cached_property
    def aggregates(self) -> dict[str, dict[str, Estimate]]:
        """By split and name. A gap has no best value, and so no optimality gap."""
        found = {s: aggregates(games) if (games := self.normalised(s)) else {} for s in SPLITS}
        found[GAP].pop("optimality gap", None)
        return found

    def rows(self) -> list[Row]:
        """One row per game in raw returns, then rows over all games in normalised returns."""
        rows, source = [], {"source": self.group.source}
        for game, runs in self.group.runs.items():
            known = {split: self.known(game, split) for split in SPLITS}
            ranges = {s: Estimate(v.mean(), v.min(), v.max()) for s, v in known.items() if len(v)}
            row = self._row(game, "return", len(runs), self.steps[game], ranges)
            rows.append(row | _deviations(known) | source)
        if not self.group.can_normalise():
            return rows
        ends = set(self.steps.values())
        steps, count = min(ends) if len(ends) == 1 else None, len(self.group.all_runs)
        counts = {f"{s}_runs": sum(len(self.known(g, s)) for g in self.steps) for s in SPLITS}
        for name in ("mean", "IQM"):
            found = {s: each[name] for s, each in self.aggregates.items() if name in each}
            row = self._row("all", f"normalised {name.lower()}", count, steps, found)
            rows.append(dict.fromkeys(rows[0]) | row | counts | source)
        return rows

    def rows_of_aggregates(self) -> list[Row]:
        about = {"group": self.label, "games": list(self.steps)}
        return [
            about | {"split": split, "measure": name, **estimate._asdict()}
            for split, estimates in self.aggregates.items()
            for name, estimate in estimates.items()
        ]

    def rows_of_runs(self) -> list[Row]:
        rows = []
        for game, runs in self.group.runs.items():
            columns = {split: self.of_runs(game, split) for split in SPLITS}
            for split in SPLITS:
                can = self.group.can_normalise()
                scores = self.of_runs(game, split, normalised=True) if can else [np.nan] * len(runs)
                columns[f"normalised_{split}"] = np.asarray(scores)
            for index, run in enumerate(runs):
                row = {"group": self.label, "game": game, "seed": run.experiment.seed}
                row |= {"run": run.name, "steps": self.steps[game], "source": self.group.source}
                rows.append(row | {name: _plain(its[index]) for name, its in columns.items()})
        return rows

    def _row(
        self, game: str, measure: str, runs: int, steps: int | None, found: dict[str, Estimate]
    ) -> Row:
        row = {"group": self.label, "game": game, "measure": measure, "runs": runs, "steps": steps}
        for split in SPLITS:
            figures = zip(("", "_low", "_high"), found.get(split, Estimate(None)), strict=True)
            row |= {split + suffix: _plain(value) for suffix, value in figures}
        return row


@dataclass(frozen=True)
class Comparison:
    """A method against the baseline, on the games that both have scores for."""

    label: str
    baseline: str
    split: str
    games: list[str]
    estimates: dict[str, Estimate]  # by the names in COMPARISONS

    def rows(self) -> list[Row]:
        about = {"group": self.label, "baseline": self.baseline, "split": self.split}
        return [
            about | {"games": self.games, "measure": name, **estimate._asdict()}
            for name, estimate in self.estimates.items()
        ]


def comparisons(everyone: Sequence[Scores], baseline: Scores) -> list[Comparison]:
    found = []
    for scores in everyone:
        for split in (TRAIN, TEST) if scores is not baseline else ():
            pair = (scores, baseline)
            games = [game for game in scores.steps if all(len(s.known(game, split)) for s in pair)]
            ours, theirs = (each.normalised(split, games) for each in pair)
            if games and ours and theirs:
                estimates = dict(zip(COMPARISONS, compare(ours, theirs), strict=True))
                found.append(Comparison(scores.label, baseline.label, split, games, estimates))
    return found


def _score(run: Run, split: str, end: int) -> float:
    """The run's score at `end`, or nan if it has no value in the ten updates that end there."""
    cuts = {name: each.where(each.steps <= end) for name, each in run.series.items()}
    if not (cut := cuts.get(split)):
        return np.nan
    if max(each.updates[-1] for each in cuts.values() if each) - cut.updates[-1] >= SCORE_UPDATES:
        return np.nan
    window = 1 if run.is_averaged else SCORE_UPDATES
    return float(cut.returns[cut.updates > cut.updates[-1] - window].mean())


def _deviations(known: dict[str, Array]) -> Row:
    deviations = {
        f"{s}_std": float(v.std(ddof=1)) if len(v) > 1 else None for s, v in known.items()
    }
    return deviations | {f"{split}_runs": len(values) for split, values in known.items()}


def _plain(value: float | None) -> float | None:
    return None if value is None or np.isnan(value) else float(value)
