"""The one rule for which runs are the same experiment.

Resuming, sweeps, `evaluate` and `graph` all follow it. Every setting belongs to a `Scope`. Runs are
averaged if they agree in the scopes EXPERIMENT and COURSE, so their games, seeds, lengths, ranks
and logging options may differ.
"""

import json
import logging
import re
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any, NamedTuple, TypeVar

from train_procgen.settings.games import GAMES
from train_procgen.settings.options import Scope
from train_procgen.settings.spec import RunSpec, Stage
from train_procgen.settings.training import FLAGS, SCHEDULED, TrainConfig
from train_procgen.settings.user_code import CODE_FLAGS, code_in

log = logging.getLogger(__name__)
T = TypeVar("T")
Facts = dict[str, Any]
UNKNOWN_GAME = "your environment"


@dataclass(frozen=True)
class Weights:
    """The checkpoint that a run started from. All seeds of its experiment have equal ones."""

    game: str | None  # None stands for the game of the run that starts from them
    update: int | None
    setup: "Setup"

    @classmethod
    def stored(cls, fields: Facts) -> "Weights":
        start = fields["setup"]["start"]
        earlier = {"start": cls.stored(start) if isinstance(start, dict) else start}
        return cls(fields["game"], fields["update"], Setup(**fields["setup"] | earlier))

    def __str__(self) -> str:
        return f"{self.game or 'the same game'} at update {self.update}"


@dataclass(frozen=True)
class Setup:
    """All that decides how a run trains, apart from its game and its seed."""

    settings: Facts
    code: dict[str, str] = field(default_factory=dict)  # the fingerprints, by name
    start: Weights | str | None = None  # another program's weights are known only by their path

    @property
    def key(self) -> str:
        """A text that is equal for equal setups."""
        return json.dumps(asdict(self), sort_keys=True)

    @property
    def versions(self) -> dict[str, str | None]:
        """The fingerprint of each piece of the user's code, or None where none is recorded."""
        names = (name for flag in CODE_FLAGS for name in code_in(self.settings.get(flag)))
        return dict.fromkeys(names) | self.code

    def ever(self, name: str) -> bool:
        """Whether a setting was on in this run, or in any run whose weights led to it."""
        is_inherited = isinstance(self.start, Weights) and self.start.setup.ever(name)
        return is_inherited or bool(self.settings.get(name))


@dataclass(frozen=True)
class Identity:
    setup: Setup  # runs with equal setups and labels are one experiment
    game: str
    seed: int | None = None
    label: str | None = None
    doubts: tuple[str, ...] = ()  # what is not recorded, and may differ between such runs

    @property
    def key(self) -> tuple[str | None, str]:
        return self.label, self.setup.key

    @property
    def setup_as_transfer(self) -> Setup:
        """If the run started from weights of its own game, name that game as other runs would."""
        if not isinstance(start := self.setup.start, Weights):
            return self.setup
        return replace(self.setup, start=replace(start, game=start.game or self.game))


class Difference(NamedTuple):
    name: str
    first: Any
    second: Any


def identity(spec: RunSpec) -> Identity:
    facts, config, origin = _facts(spec), spec.config, spec.config.origin or {}
    doubts = [f"the function that was their {name}" for name in SCHEDULED if name in origin]
    if origin.get("wrappers"):
        doubts.append("their wrappers' arguments")
    if not spec.knows_game and "env" not in origin:
        doubts.append("their environments")
    if config.load_path and not origin.get("started_from"):
        doubts.append("the weights that they started from")
    settings = facts[Scope.EXPERIMENT] | facts[Scope.COURSE]
    label, start = settings.pop("label"), settings.pop("started_from")
    code = {name: digest for its in (config.code or {}).values() for name, digest in its.items()}
    setup = Setup(_as_stored(settings), code, start)
    return Identity(setup, _game(spec), config.seed, label, tuple(doubts))


def diff(first: RunSpec, second: RunSpec, *scopes: Scope) -> list[Difference]:
    """List what two runs differ in, within the given scopes. Their code is not compared."""
    ours, theirs = _facts(first), _facts(second)
    return [
        Difference(name, ours[scope].get(name), theirs[scope].get(name))
        for scope in scopes
        for name in ours[scope] | theirs[scope]
        if _as_stored(ours[scope].get(name)) != _as_stored(theirs[scope].get(name))
    ]


def usual_settings(spec: RunSpec) -> Facts:
    """The settings that a run's setup would have if the user had chosen only its algorithm."""
    usual = {"env_name": TrainConfig.env_name, "precision": "float32", **spec.defaults}
    options = {name: value for name, value in usual.items() if name not in FLAGS}
    return identity(RunSpec.stored(usual | {"part_options": options})).setup.settings


def describe_weights(trained_by: RunSpec, update: int | None) -> Facts:
    """The `Weights` of a checkpoint, as a run that starts from them stores them."""
    parent = identity(trained_by)
    return asdict(Weights(parent.game, update, parent.setup))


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
    if len(kept) > 1 and doubts and not identities[0].label:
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
        "started_from": _first_weights(spec),
    }
    functions = {f"{name}_schedule": origin[name] for name in SCHEDULED if name in origin}
    stages = [*spec.earlier_stages, Stage(spec.global_timesteps, config.precision)]
    ends = [stage.global_timesteps // spec.global_batch * spec.global_batch for stage in stages]
    facts[Scope.COURSE] |= {
        "precision": _in_turn([stage.precision for stage in stages]),
        **functions,
        # The budget matters only where a schedule is stretched over it.
        "schedule_steps": _in_turn(ends) if functions or config.has_linear_schedule else None,
    }
    return facts


def _first_weights(spec: RunSpec) -> Weights | str | None:
    if not (stored := (spec.config.origin or {}).get("started_from")):
        path = spec.config.load_path
        return path and re.sub(rf"\d+|{'|'.join(GAMES)}", "*", path)
    weights = Weights.stored(stored)
    return replace(weights, game=None) if weights.game == _game(spec) else weights


def _game(spec: RunSpec) -> str:
    described = (spec.config.origin or {}).get("env", UNKNOWN_GAME)
    return spec.config.env_name if spec.knows_game else str(described)


def _in_turn(values: Sequence[object]) -> str:
    return " then ".join(map(str, dict.fromkeys(values)))


def _as_stored(value: Any) -> Any:
    """The value as JSON gives it back: with lists in place of tuples."""
    return json.loads(json.dumps(value, default=asdict))
