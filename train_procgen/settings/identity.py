"""The one rule for which runs are seeds of the same experiment. `graph` and `evaluate` follow it.

Two runs are if they agree in their `setup`. It leaves out the game, the seed, the budget unless a
schedule depends on it, and whatever does not change the training, such as evaluation.
"""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any, TypeVar

from train_procgen.settings.algorithm import SCHEDULED
from train_procgen.settings.environment import EnvConfig
from train_procgen.settings.games import GAMES
from train_procgen.settings.training import TrainConfig, ValidationConfig

T = TypeVar("T")
UNKNOWN_GAME, _SAME_GAME = "your environment", "the same game"
_LEFT_OUT = ("env_name", "load_path", *ValidationConfig.names())


@dataclass(frozen=True)
class Experiment:
    setup: dict[str, Any]
    game: str
    seed: int | None = None
    doubts: tuple[str, ...] = ()  # what may differ between runs that have this setup

    @property
    def key(self) -> str:
        return json.dumps(self.setup, sort_keys=True)

    def as_transfer(self) -> "Experiment":
        """If it started from weights of its own game, describe it as other games' runs would."""
        if not (start := self.setup.get("started_from")):
            return self
        named = start.replace(_SAME_GAME, self.game)
        return replace(self, setup=self.setup | {"started_from": named})


def experiment_of(
    settings: Mapping[str, Any], launches: Sequence[Mapping[str, Any]] = ()
) -> Experiment:
    """`settings` are a run's or a checkpoint's, and `launches` are those of its config.json."""
    config = TrainConfig.pick(settings)
    origin, knows_game = dict(config.origin or {}), "env_name" in settings
    left_out = (*_LEFT_OUT, *([] if knows_game else EnvConfig.names()))
    setup = {n: getattr(config, n) for n in TrainConfig.experiment_names() if n not in left_out}
    setup |= setup.pop("part_options") or {}
    setup["learners"] = max(1, (config.global_timesteps or 0) // config.timesteps_per_proc)
    doubts = []

    notes = [note for launch in launches for note in launch.get("notes", ())]
    functions = [n for n in SCHEDULED if any(s.startswith(f"{n} follows a") for s in notes)]
    for name in {*functions, *origin.keys() & set(SCHEDULED)}:
        setup[f"{name}_schedule"] = origin.get(name, "a function")
        doubts.append(f"the function that was their {name}")
    is_scheduled = bool(doubts) or config.has_linear_schedule
    batch = config.batch * setup["learners"]
    budgets = [  # a launch that did no update left no trace
        launch["global_timesteps"]
        for launch, later in pairwise(launches)
        if later["from_update"] > launch["from_update"]
    ] + [config.global_timesteps or config.timesteps_per_proc]
    ends = list(dict.fromkeys(budget // batch * batch for budget in budgets))
    setup["schedule_steps"] = " then ".join(map(str, ends)) if is_scheduled else None

    game = config.env_name if knows_game else origin.get("env", UNKNOWN_GAME)
    setup["wrappers"], setup["env_options"] = origin.get("wrappers"), origin.get("env_options")
    if setup["wrappers"]:
        doubts.append("their wrappers' arguments")
    if not knows_game and "env" not in origin:
        doubts.append("their environments")
    parent = dict(origin.get("started_from") or {})
    setup["started_from"] = parent.pop("weights", None)
    setup |= {f"first run's {name}": value for name, value in parent.items()}
    if config.load_path and not parent:  # older runs, and other programs' weights
        setup["started_from"] = re.sub(rf"\d+|{'|'.join(GAMES)}", "*", config.load_path)
        doubts.append("the weights that they started from")
    return Experiment(setup | {"label": config.label}, game, config.seed, tuple(doubts))


def describe_start(stored: Mapping[str, Any], update: int | None, game: str) -> Any:
    """Describe stored weights so that all seeds of one experiment get the same description."""
    if stored.get("seed") is None:
        return None
    parent = experiment_of(stored)
    source = _SAME_GAME if parent.game == game else parent.game
    setup = {name: value for name, value in parent.setup.items() if name != "label"}
    return json.loads(json.dumps({"weights": f"{source} at update {update}", **setup}))


def as_seeds(
    runs: Sequence[T],
    describe: Callable[[T], tuple[str, Experiment]],
    report: Callable[[str], None],
) -> list[T]:
    """Of runs that have one setup and game, keep the first of each seed, and voice any doubt."""
    kept: dict[object, T] = {}
    for run in runs:
        name, experiment = describe(run)
        first = kept.setdefault(name if experiment.seed is None else (experiment.seed,), run)
        if first is not run:
            report(
                f"warning: leaving out {name}: it is in one group with {describe(first)[0]}, and "
                "has the same seed. If it is another experiment, give it another label or group"
            )
    names, experiments = zip(*map(describe, kept.values()), strict=True)
    doubts = dict.fromkeys(doubt for each in experiments for doubt in each.doubts)
    if len(kept) > 1 and doubts and not experiments[0].setup.get("label"):
        report(
            f"warning: {', '.join(names)} are taken for seeds of one experiment, but "
            f"{' and '.join(doubts)} are not recorded. A label settles it"
        )
    return list(kept.values())
