"""Turns `--algorithm`, `--addon` and their options into a run's settings, and into its parts.

None of this loads TensorFlow, unless a user's own module does.
"""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from functools import partial
from typing import Any, TypeVar

import numpy as np

from train_procgen.envs.factory import make_env, spaces_of
from train_procgen.envs.vec_env import EpisodeMonitor, VecEnv, wrapped
from train_procgen.errors import ArgumentError, UsageError
from train_procgen.methods import ALGORITHMS
from train_procgen.methods.base import Addon, Algorithm, Part, key_of, options_of
from train_procgen.methods.level_replay import LevelReplay
from train_procgen.methods.regularizers import Regularizers
from train_procgen.runtime.backend import quietly
from train_procgen.settings.algorithm import MethodConfig
from train_procgen.settings.environment import EnvConfig
from train_procgen.settings.evaluation import (
    AgentConfig,
    DropoutConfig,
    EvaluateConfig,
    RenderConfig,
)
from train_procgen.settings.kinds import nearest
from train_procgen.settings.network import Spaces
from train_procgen.settings.options import convert
from train_procgen.settings.plan import BUDGETS, with_preset
from train_procgen.settings.training import TrainConfig
from train_procgen.settings.user_code import UserCode

PartT = TypeVar("PartT", bound=Part)
Fields = dict[str, dataclasses.Field[Any]]
_GROUPS = (TrainConfig, AgentConfig, EvaluateConfig, DropoutConfig, RenderConfig)
_RESERVED = {
    *(name for group in _GROUPS for name in group.names()),
    *("total_timesteps", "help", "paths", "env", "comm", "config", "state", "env_state", "rng"),
    *dir(Algorithm),
    *dir(Addon),
    "buffer",
}
_NEEDS = ("next_obs", "level_seeds", "seeds")


def user_options(given: Mapping[str, Any]) -> dict[str, Fields]:
    """Import the parts that the user has named, and return each one's options by its name."""
    code = UserCode(given)
    names = MethodConfig.pick(code.settings)
    kinds: list[type[Part]] = [*_addon_classes(names.addon, code)]
    if code.names("algorithm"):
        kinds.insert(0, _algorithm_class(names.algorithm, code))
    _all_options(kinds)
    return {kind.__name__: options_of(kind) for kind in kinds}


def built_in_options() -> dict[str, Fields]:
    return {name: options_of(kind) for name, kind in ALGORITHMS.items()}


def with_method(given: Mapping[str, Any], code: UserCode) -> dict[str, Any]:
    """Put the algorithm's defaults beneath `given`, and gather the parts' options in a table."""
    names = MethodConfig.pick(given)
    algorithm, addons = _algorithm_class(names.algorithm, code), _addon_classes(names.addon, code)
    for name in algorithm.defaults.keys() - set(TrainConfig.names()):
        raise UsageError(f"the defaults of --algorithm {names.algorithm} have no such flag: {name}")
    own, others = split_options(given)
    fields = _all_options([algorithm, *addons])
    values = {name: field.default for name, field in fields.items()} | _converted(others, fields)
    wrapping = [
        n for n, kind in zip(names.addon or (), addons, strict=True) if kind.wraps_evaluation
    ]
    derived = {"part_options": values or None, "evaluation_addons": tuple(wrapping) or None}
    chosen = {*with_preset({"preset": own.get("preset")}, 1), *own}  # a preset overrides them too
    chosen |= {*BUDGETS} if chosen & {*BUDGETS} else set()
    defaults = {name: value for name, value in algorithm.defaults.items() if name not in chosen}
    return defaults | own | derived


def split_options(given: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Separate the train command's own settings from the options of parts."""
    own = {name: value for name, value in given.items() if name in TrainConfig.names()}
    return own, {name: value for name, value in given.items() if name not in own}


def require_same_options(config: TrainConfig, code: UserCode) -> None:
    """Refuse a resume that gives a part's option another value than the run has."""
    kinds = [_algorithm_class(config.algorithm, code), *_addon_classes(config.addon, code)]
    fields = _all_options(kinds)
    for name, value in _converted(split_options(code.settings)[1], fields).items():
        if value != (stored := (config.part_options or {}).get(name, fields[name].default)):
            raise UsageError(
                f"--resume cannot alter the experiment: --{name} {value} (the run has {stored}). "
                "To branch off, start a new run with --load_path"
            )


def make_parts(config: TrainConfig, code: UserCode) -> tuple[Algorithm, list[Addon]]:
    """Make and check a run's algorithm and add-ons. They are not set up yet."""
    algorithm = _algorithm_class(config.algorithm, code)(config)
    users = [kind(config) for kind in _addon_classes(config.addon, code)]
    flags = [f"--algorithm {config.algorithm}", *(f"--addon {n}" for n in config.addon or ())]
    for flag, part in zip(flags, [algorithm, *users], strict=True):
        _check(part, flag, algorithm.defaults)
    addons: list[Addon] = [LevelReplay(config)] if config.curriculum == "plr" else []
    addons += [*users, Regularizers(config, code)] if config.regularizer else users
    if len({key_of(addon) for addon in addons}) < len(addons):
        raise UsageError("two add-ons have the same class name: rename one of them")
    return algorithm, addons


def evaluation_wrappers(stored: Mapping[str, Any], code: UserCode) -> dict[str, type[Addon]]:
    """The named add-ons that wrap evaluation, in the run's order, with any others outermost."""
    names = AgentConfig.pick(code.settings).addon or ()
    kinds = dict(zip(names, _addon_classes(names, code), strict=True))
    ordered = [*(stored.get("evaluation_addons") or ()), *names]
    return {name: kinds[name] for name in ordered if name in kinds and kinds[name].wraps_evaluation}


def evaluation_addons(stored: Mapping[str, Any], code: UserCode) -> list[Addon]:
    """Make those add-ons, with the run's options beneath the given ones."""
    if not (kinds := list(evaluation_wrappers(stored, code).values())):
        return []
    given = {name: code.settings[name] for name in _all_options(kinds) if name in code.settings}
    config = TrainConfig.pick(
        {**stored, "part_options": (stored.get("part_options") or {}) | given}
    )
    return [kind(config) for kind in kinds]


def wrappers_of(
    addons: Sequence[Addon], stream: Callable[[str], np.random.Generator], *, evaluating: bool
) -> list[Callable[[VecEnv], VecEnv]]:
    """The add-ons' wrappers, innermost first. `stream` gives each a random stream by its name."""
    chosen = [addon for addon in addons if addon.wraps_evaluation or not evaluating]
    return [partial(addon.wrap_env, rng=stream(key_of(addon))) for addon in chosen]


def wrapped_spaces(source: EnvConfig | VecEnv, addons: list[Addon]) -> Spaces:
    """The spaces that the network sees. Only a wrapper of evaluation too may change them."""
    wrappers = wrappers_of(addons, lambda _: np.random.default_rng(0), evaluating=True)
    if isinstance(source, EnvConfig):
        spaces = spaces_of(source, render=getattr(source, "video_best", False))
        if not wrappers:
            return spaces
        with closing(make_env(source, len(source.games), 0)) as env:
            return wrapped_spaces(env, addons)
    outermost: VecEnv = EpisodeMonitor(source) if wrappers else source
    for wrap in wrappers:
        outermost = wrapped(outermost, wrap)
    return outermost.spaces


def _algorithm_class(name: str, code: UserCode) -> type[Algorithm]:
    return ALGORITHMS.get(name) or _user_class("algorithm", name, code, Algorithm)


def _addon_classes(names: tuple[str, ...] | None, code: UserCode) -> list[type[Addon]]:
    return [_user_class("addon", name, code, Addon) for name in names or ()]


def _user_class(flag: str, name: str, code: UserCode, base: type[PartT]) -> type[PartT]:
    with quietly():  # the module probably imports TensorFlow
        kind = code.get(flag, name)
    if not (isinstance(kind, type) and issubclass(kind, base)):
        raise UsageError(f"--{flag} {name} is not a subclass of train_procgen.{base.__name__}")
    return kind


def _all_options(kinds: Sequence[type[Part]]) -> Fields:
    fields: Fields = {}
    for kind in kinds:
        for name, field in options_of(kind).items():
            if name in _RESERVED or fields.setdefault(name, field) is not field:
                raise UsageError(f"the option {name} of {kind.__name__} is taken: rename it")
    return fields


def _converted(values: Mapping[str, Any], fields: Fields) -> dict[str, Any]:
    for name in values.keys() - fields.keys():
        owners = [key for key, kind in ALGORITHMS.items() if name in options_of(kind)]
        if owners:
            raise UsageError(
                f"--{name} is an option of --algorithm {owners[0]}, which is not in use"
            )
        raise ArgumentError(f"there is no option {name}{nearest(name, [*fields, *_RESERVED])}")
    return {name: convert(fields[name], value) for name, value in values.items()}


def _check(part: Part, flag: str, defaults: Mapping[str, Any]) -> None:
    for name in {*part.needs} - {*_NEEDS}:
        raise UsageError(f"{flag} needs {name!r}, which is not one of {', '.join(_NEEDS)}")
    for name in part.unsupported:
        if (value := getattr(part.config, name)) != defaults.get(name, getattr(TrainConfig, name)):
            raise UsageError(f"--{name} {value} is not allowed with {flag}")
    try:
        part.check()
    except ValueError as error:
        raise UsageError(f"{flag} is not allowed: {error}") from None
