"""The one rule for which runs are the same experiment.

Resuming, sweeps, `evaluate` and `graph` all follow it. Every setting belongs to a `Scope`. Runs are
averaged if they agree in the scopes EXPERIMENT and COURSE, so their games, seeds, lengths, ranks
and logging options may differ.
"""

import json
import logging
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeVar

from train_procgen.settings.games import GAMES
from train_procgen.settings.options import Scope
from train_procgen.settings.spec import RunSpec, Stage
from train_procgen.settings.training import FLAGS, SCHEDULED, TrainConfig

log = logging.getLogger(__name__)
T = TypeVar("T")
Facts = dict[str, Any]
UNKNOWN_GAME, _SAME_GAME = "your environment", "the same game"


@dataclass(frozen=True)
class Identity:
    setup: Facts  # runs with equal setups are one experiment
    game: str
    seed: int | None = None
    doubts: tuple[str, ...] = ()  # what is not recorded, and may differ between such runs

    @property
    def key(self) -> str:
        return json.dumps(self.setup, sort_keys=True)

    def as_transfer(self) -> "Identity":
        """If the run started from weights of its own game, name that game as other runs would."""
        if not (start := self.setup.get("started_from")):
            return self
        named = start.replace(_SAME_GAME, self.game)
        return replace(self, setup=self.setup | {"started_from": named})


class Difference(NamedTuple):
    name: str
    first: Any
    second: Any


def identity(spec: RunSpec) -> Identity:
    facts, origin = _facts(spec), spec.config.origin or {}
    doubts = [f"the function that was their {name}" for name in SCHEDULED if name in origin]
    if origin.get("wrappers"):
        doubts.append("their wrappers' arguments")
    if not spec.knows_game and "env" not in origin:
        doubts.append("their environments")
    if spec.config.load_path and not origin.get("started_from"):
        doubts.append("the weights that they started from")
    setup = facts[Scope.EXPERIMENT] | facts[Scope.COURSE]
    return Identity(setup, _game(spec), spec.config.seed, tuple(doubts))


def diff(first: RunSpec, second: RunSpec, *scopes: Scope) -> list[Difference]:
    """List what two runs differ in, within the given scopes."""
    ours, theirs = _facts(first), _facts(second)
    return [
        Difference(name, ours[scope].get(name), theirs[scope].get(name))
        for scope in scopes
        for name in ours[scope] | theirs[scope]
        if _as_stored(ours[scope].get(name)) != _as_stored(theirs[scope].get(name))
    ]


def usual_setup(spec: RunSpec) -> Facts:
    """The setup that a run would have if the user had chosen nothing but its algorithm."""
    usual = {"env_name": TrainConfig.env_name, "precision": "float32", **spec.defaults}
    options = {name: value for name, value in usual.items() if name not in FLAGS}
    return identity(RunSpec.stored(usual | {"part_options": options})).setup


def describe_weights(trained_by: RunSpec, update: int | None) -> Facts:
    """Describe stored weights so that all seeds of one experiment get the same description."""
    parent = identity(trained_by)
    setup = {name: value for name, value in parent.setup.items() if name != "label"}
    described: Facts = _as_stored({"weights": f"{parent.game} at update {update}", **setup})
    return described


def as_seeds(runs: Sequence[T], describe: Callable[[T], tuple[str, Identity]]) -> list[T]:
    """Of runs that have one setup and game, keep the first of each seed, and warn of any doubt.

    `describe` returns a run's name and identity.
    """
    kept: dict[object, T] = {}
    for run in runs:
        name, its = describe(run)
        first = kept.setdefault(name if its.seed is None else (its.seed,), run)
        if first is not run:
            log.warning(
                f"leaving out {name}: it has the same settings and seed as {describe(first)[0]}. "
                "If it is another experiment, give it another label or group"
            )
    names, identities = zip(*map(describe, kept.values()), strict=True)
    doubts = dict.fromkeys(doubt for each in identities for doubt in each.doubts)
    if len(kept) > 1 and doubts and not identities[0].setup.get("label"):
        log.warning(
            f"{', '.join(names)} are taken for seeds of one experiment, but "
            f"{' and '.join(doubts)} are not recorded. Give them a label to confirm it"
        )
    return list(kept.values())


def _facts(spec: RunSpec) -> dict[Scope, Facts]:
    """Sort a run's settings, and what follows from them, into their scopes."""
    config, origin = spec.config, spec.config.origin or {}
    facts: dict[Scope, Facts] = {scope: {} for scope in Scope}
    for name, value in spec.settings.items():
        if name in FLAGS:
            facts[FLAGS[name].metadata["scope"]][name] = value
    facts[Scope.EXPERIMENT] |= {
        "num_envs over all learners": spec.global_envs,  # however they are divided among ranks
        **(config.part_options or {}),
        "wrappers": origin.get("wrappers"),
        "env_options": origin.get("env_options"),
        **_first_weights(spec),
    }
    functions = {f"{name}_schedule": origin[name] for name in SCHEDULED if name in origin}
    code = config.code or {}
    stages = [*spec.earlier_stages, Stage(spec.global_timesteps, config.precision)]
    ends = [stage.global_timesteps // spec.global_batch * spec.global_batch for stage in stages]
    facts[Scope.COURSE] |= {
        "precision": _in_turn([stage.precision for stage in stages]),
        **functions,
        **{f"code of {name}": digest for its in code.values() for name, digest in its.items()},
        # The budget matters only where a schedule is stretched over it.
        "schedule_steps": _in_turn(ends) if functions or config.has_linear_schedule else None,
    }
    return facts


def _first_weights(spec: RunSpec) -> Facts:
    """Describe the weights of `--load_path`. Another program's are known by their path alone."""
    path, parent = spec.config.load_path, dict((spec.config.origin or {}).get("started_from") or {})
    if not parent:
        return {"started_from": path and re.sub(rf"\d+|{'|'.join(GAMES)}", "*", path)}
    game, at, update = parent.pop("weights").rpartition(" at update ")
    source = (_SAME_GAME if game == _game(spec) else game) + at + update
    return {"started_from": source} | {f"first run's {name}": v for name, v in parent.items()}


def _game(spec: RunSpec) -> str:
    described = (spec.config.origin or {}).get("env", UNKNOWN_GAME)
    return spec.config.env_name if spec.knows_game else str(described)


def _in_turn(values: Sequence[object]) -> str:
    return " then ".join(map(str, dict.fromkeys(values)))


def _as_stored(value: Any) -> Any:
    """The value as JSON gives it back: with lists in place of tuples."""
    return json.loads(json.dumps(value))
