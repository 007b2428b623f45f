"""Sorts runs into groups of seeds, and names each group by what sets it apart."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from train_procgen.algorithms import ALGORITHMS
from train_procgen.algorithms.ppo2 import PPO2
from train_procgen.config.environment import EnvConfig
from train_procgen.config.games import normalised_return, scoring_mode
from train_procgen.config.plan import experiment_settings, plan_new_run
from train_procgen.core.parts import options_of
from train_procgen.errors import UsageError
from train_procgen.results.series import Run


@dataclass(frozen=True)
class Group:
    label: str
    runs: dict[str, list[Run]]  # by game
    mode: str | None
    published: bool

    def can_normalise(self) -> bool:
        return all(normalised_return(game, self.mode, 0) is not None for game in self.runs)

    def normalise(self, game: str, returns: Any) -> Any:
        normalised = normalised_return(game, self.mode, returns)
        if normalised is None:
            hint = "give --distribution_mode" if self.mode is None else "leave it out"
            raise UsageError(
                f"--normalize_and_reduce is defined for single Procgen games in easy or hard "
                f"mode, and {self.runs[game][0].name} is {game} in {self.mode or 'unknown'} mode: "
                f"{hint}"
            )
        return normalised


def group_runs(runs: Sequence[Run]) -> list[Group]:
    setups: list[dict[str, Any]] = []
    for run in runs:
        if run.setup not in setups:
            setups.append(run.setup)
    groups = []
    for setup in setups:
        members = [run for run in runs if run.setup == setup]
        games = sorted({run.game for run in members})
        by_game = {game: [run for run in members if run.game == game] for game in games}
        label = _label(setup, setups)
        mode = scoring_mode(setup)
        groups.append(Group(label, by_game, mode, members[0].published))
    return groups


def _label(setup: dict[str, Any], everyone: list[dict[str, Any]]) -> str:
    if "published" in setup:
        return f"OpenAI {setup['published']}"
    peers = [s for s in everyone if "published" not in s and s.get("logs") == setup.get("logs")]
    # An option of a user's part sets a run apart only from the runs that have that part.
    differing = [
        name for name in setup if any(p.get(name, setup[name]) != setup[name] for p in peers)
    ]
    differing += [
        name for name in EnvConfig.names() if name in setup and any(name not in p for p in peers)
    ]
    algorithm = ALGORITHMS.get(setup.get("algorithm", ""), PPO2)
    defaults = experiment_settings(plan_new_run({**algorithm.defaults, "precision": "float32"}, 1))
    defaults |= {name: field.default for name, field in options_of(algorithm).items()}
    unusual = [name for name in differing if setup[name] != defaults.get(name)]
    named = ["algorithm"] if "algorithm" in differing and not unusual else unusual or differing
    parts = [f"{name} {_spell(setup[name])}" for name in dict.fromkeys(named)]
    if len(parts) > 2 and not unusual:
        parts = ["defaults"]
    return ", ".join([setup["logs"], *parts] if "logs" in setup else parts) or "train-procgen"


def _spell(value: Any) -> str:
    if isinstance(value, list | tuple):
        return " ".join(map(_spell, value))
    if isinstance(value, float):
        return f"{value:.12g}"
    return str(value).lower() if value is None or isinstance(value, bool) else str(value)
