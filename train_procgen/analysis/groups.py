"""Sorts runs into groups of seeds, and names each group by its label or by what sets it apart."""

import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import takewhile
from typing import Any

import numpy as np

from train_procgen.analysis.published import paper_experiment
from train_procgen.analysis.series import Run
from train_procgen.errors import UsageError
from train_procgen.methods import ALGORITHMS
from train_procgen.methods.base import options_of
from train_procgen.methods.ppo2 import PPO2
from train_procgen.settings.environment import EnvConfig
from train_procgen.settings.games import normalised_return, scoring_mode
from train_procgen.settings.identity import Experiment, as_seeds, experiment_of
from train_procgen.storage.lookup import Report

Setup = dict[str, Any]
# These decide how a run is scored, so even the user's own groups keep their values apart.
_SCORING = {
    "distribution_mode": None,
    "num_levels": None,
    "use_sequential_levels": False,
    "curriculum": "uniform",
}


@dataclass(frozen=True)
class Group:
    label: str
    runs: dict[str, list[Run]]  # by game
    mode: str | None
    published: bool
    source: str = ""  # how the returns in its runs' `series` were measured

    @property
    def all_runs(self) -> list[Run]:
        return [run for runs in self.runs.values() for run in runs]

    @property
    def method(self) -> str | None:
        """The label that the user gave its runs. Its own may add what sets it apart."""
        return self.all_runs[0].setup.get("label")

    def changed(self, change: Callable[[Run], Run]) -> "Group":
        return replace(self, runs={game: list(map(change, its)) for game, its in self.runs.items()})

    def can_normalise(self) -> bool:
        return all(normalised_return(game, self.mode, 0) is not None for game in self.runs)

    def normalise(self, game: str, returns: Any) -> Any:
        normalised = normalised_return(game, self.mode, returns)
        if normalised is None:
            hint = "give --distribution_mode" if self.mode is None else "leave it out"
            raise UsageError(
                f"normalised returns are defined for single Procgen games in easy or hard "
                f"mode, and {self.runs[game][0].name} is {game} in {self.mode or 'unknown'} mode: "
                f"{hint}"
            )
        return normalised


def group_runs(runs: Sequence[Run], named: Sequence[str], report: Report) -> list[Group]:
    """`named` are the user's own groups, as NAME=PATTERN. They come first, in that order."""
    by_setup: dict[str, list[Run]] = defaultdict(list)
    for run in _with_named_groups(runs, named, report):
        by_setup[run.experiment.key].append(run)
    for key, members in list(by_setup.items()):  # one game's weights, fine-tuned on it and others
        transfers = [replace(run, experiment=run.experiment.as_transfer()) for run in members]
        [other, *more] = {run.experiment.key for run in transfers}
        if not more and other != key and other in by_setup:
            by_setup[other] += transfers
            del by_setup[key]
    setups, groups = [members[0].setup for members in by_setup.values()], []
    for members, setup, label in zip(by_setup.values(), setups, _labels(setups), strict=True):
        by_game = {
            game: _seeds([run for run in members if run.game == game], report)
            for game in sorted({run.game for run in members})
        }
        groups.append(Group(label, by_game, scoring_mode(setup), "published" in setup))
    return groups


def _with_named_groups(runs: Sequence[Run], named: Sequence[str], report: Report) -> list[Run]:
    published = [run for run in runs if "published" in run.setup]
    left, result = [run for run in runs if "published" not in run.setup], list[Run]()
    for name, _, pattern in (each.partition("=") for each in named):
        expression = re.compile(".*".join(map(re.escape, pattern.split("*"))))
        members = [run for run in left if expression.search(f"{run.name}/")]
        if not members:
            raise UsageError(
                f"--group {name}={pattern} matches no run that is left, such as {runs[0].name}"
            )
        left = [run for run in left if not expression.search(f"{run.name}/")]
        ours = [run.setup for run in members if "logs" not in run.setup]
        if differing := [n for setup in ours for n in _differing(setup, ours) if n != "label"]:
            report(f"warning: the runs of {name} differ in {', '.join(dict.fromkeys(differing))}")
        for run in members:
            setup = {key: run.setup.get(key, usual) for key, usual in _SCORING.items()}
            setup["label"] = name
            result.append(replace(run, experiment=replace(run.experiment, setup=setup)))
    return result + left + published


def _seeds(runs: list[Run], report: Report) -> list[Run]:
    """Of copies of one run, the one that got furthest is kept."""

    def describe(run: Run) -> tuple[str, Experiment]:
        is_foreign = run.experiment.seed is None
        return run.name, replace(run.experiment, doubts=()) if is_foreign else run.experiment

    kept: list[Run] = []
    for run in as_seeds(sorted(runs, key=lambda run: -run.end), describe, report):
        if twin := next((other for other in kept if _is_a_copy(run, other)), None):
            report(f"warning: leaving out {run.name}: its returns are a copy of {twin.name}'s")
        else:
            kept.append(run)
    if len(kept) > 1 and "logs" in kept[0].setup and not paper_experiment(kept[0].setup):
        report(f"taken for seeds of one experiment: {', '.join(run.name for run in kept)}")
    return sorted(kept, key=lambda run: run.name)


def _is_a_copy(run: Run, longer: Run) -> bool:
    """Other programs' logs record no seed. Ten different returns do not repeat by chance."""
    key = next(iter(run.measured), ("", ""))
    if run.experiment.seed is not None or key not in longer.measured:
        return False
    returns = run.measured[key].returns
    is_same = np.array_equal(returns, longer.measured[key].returns[: len(returns)])
    return is_same and len(set(returns)) >= 10


def _labels(setups: list[Setup]) -> list[str]:
    """Name each setup, so that no two have the same name."""
    paths = _without_common_part([setup["logs"] for setup in setups if "logs" in setup])
    labels = [_label(setup, setups, paths.get(setup.get("logs", ""))) for setup in setups]
    return [
        f"{label} ({labels[: index + 1].count(label)})" if labels.count(label) > 1 else label
        for index, label in enumerate(labels)
    ]


def _without_common_part(paths: list[str]) -> dict[str, str]:
    """Leave out the words that all paths begin and end with, but for the one before a number."""
    words = {path: re.findall(r"[^-_/ ]+|.", path) for path in paths}

    def shared(lists: list[list[str]]) -> int:
        return len(list(takewhile(lambda same: len(set(same)) == 1, zip(*lists, strict=False))))

    start = shared(list(words.values()))
    end = shared([each[start:][::-1] for each in words.values()])
    if any(each[start : start + 1] and each[start][0].isdigit() for each in words.values()):
        start = max(0, start - 2)
    short = {path: "".join(each[start : len(each) - end]) for path, each in words.items()}
    return short if all(short.values()) and len(short) > 1 else {path: path for path in paths}


def _differing(setup: Setup, peers: list[Setup]) -> list[str]:
    """An option of a user's part sets a run apart only from the runs that have that part."""
    names = [name for name in setup if any(p.get(name, setup[name]) != setup[name] for p in peers)]
    return names + [n for n in EnvConfig.names() if n in setup and any(n not in p for p in peers)]


def _label(setup: Setup, everyone: list[Setup], path: str | None) -> str:
    if "published" in setup:
        return f"OpenAI {setup['published']}"
    names = ("published", "logs", "label")
    differing = _differing(
        setup, [s for s in everyone if all(s.get(n) == setup.get(n) for n in names)]
    )
    algorithm = ALGORITHMS.get(setup.get("algorithm", ""), PPO2)
    usual = {**algorithm.defaults, "env_name": EnvConfig.env_name, "precision": "float32"}
    defaults = experiment_of(usual).setup
    defaults |= {name: field.default for name, field in options_of(algorithm).items()}
    unusual = [name for name in differing if setup[name] != defaults.get(name)]
    named = ["algorithm"] if "algorithm" in differing and not unusual else unusual or differing
    parts = [f"{name} {_spell(setup[name])}" for name in dict.fromkeys(named)]
    if len(parts) > 2 and not unusual:
        parts = ["defaults"]
    return ", ".join(filter(None, [setup.get("label") or path, *parts])) or "train-procgen"


def _spell(value: Any) -> str:
    if isinstance(value, list | tuple):
        return " ".join(map(_spell, value))
    if isinstance(value, float):
        return f"{value:.12g}"
    return str(value).lower() if value is None or isinstance(value, bool) else str(value)
