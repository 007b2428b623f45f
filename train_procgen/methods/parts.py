"""Makes and checks the algorithm and the add-ons that a run's settings name.

None of this loads TensorFlow, unless a user's own module does.
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from train_procgen.core.policy import Hook
from train_procgen.envs.factory import make_env, spaces_of
from train_procgen.envs.vec_env import EnvWrapper, EpisodeMonitor, VecEnv, wrapped, wrappers_around
from train_procgen.errors import UsageError
from train_procgen.methods.base import Addon, Algorithm, Part, key_of
from train_procgen.methods.hooks import overrides, require_spelling
from train_procgen.methods.level_replay import LevelReplay
from train_procgen.methods.regularizers import Regularizers
from train_procgen.settings.environment import EnvConfig
from train_procgen.settings.evaluation import (
    AgentConfig,
    DropoutConfig,
    EvaluateConfig,
    RenderConfig,
)
from train_procgen.settings.network import Spaces
from train_procgen.settings.options import options_of
from train_procgen.settings.resolve import part_fields
from train_procgen.settings.spec import RunSpec
from train_procgen.settings.spelling import nearest
from train_procgen.settings.training import FLAGS, TrainConfig
from train_procgen.settings.user_code import UserCode

_GROUPS = (TrainConfig, AgentConfig, EvaluateConfig, DropoutConfig, RenderConfig)
# An option becomes a flag, a keyword and an attribute, so it cannot have any of these names.
_TAKEN = {
    *(name for group in _GROUPS for name in group.names()),
    *("total_timesteps", "global_envs", "help", "paths", "env", "comm"),
    *(
        "config",
        "state",
        "env_state",
        "rng",
        "learner_rank",
        "buffer",
        *dir(Algorithm),
        *dir(Addon),
    ),
}
_NEEDS = ("next_obs", "level_seeds", "seeds", "logits")


@dataclass(frozen=True)
class Method:
    algorithm: Algorithm
    addons: tuple[Addon, ...]
    code: UserCode  # in which a learner finds the run's optimizer

    @property
    def parts(self) -> list[Part]:
        """The add-ons come first, as the algorithm's learners include their losses."""
        return [*self.addons, self.algorithm]

    @property
    def heads(self) -> dict[str, Any]:
        """The fields of the network's specification that the algorithm decides."""
        algorithm = self.algorithm
        support, greedy = tuple(map(float, algorithm.value_support)), bool(algorithm.greedy)
        return {
            "value_network": algorithm.value_network,
            "value_support": support,
            "greedy": greedy,
        }

    def needs(self, *, is_learner: bool = True) -> set[str]:
        """The optional entries that a rank's batches must have. Test workers run no add-on."""
        parts = self.parts if is_learner else [self.algorithm]
        return {entry for part in parts for entry in part.needs}


def make_method(spec: RunSpec, spaces: Spaces) -> Method:
    """Make and check a run's parts for an environment with these `spaces`. None is set up yet."""
    config = spec.config
    algorithm = _make_part(spec, "algorithm", config.algorithm)
    addons: list[Addon] = [LevelReplay(config)] if config.curriculum == "plr" else []
    addons += [_make_part(spec, "addon", name) for name in config.addon or ()]
    if config.regularizer:
        addons.append(Regularizers(config, spec.code, spaces))
    for name in spec.code.names("optimizer"):
        _checked(spec.code.part("optimizer", name))
    if len({key_of(addon) for addon in addons}) < len(addons):
        raise UsageError("two add-ons have the same class name: rename one of them")
    return Method(algorithm, tuple(addons), spec.code)


def evaluation_addons(stored: Mapping[str, Any], code: UserCode) -> dict[str, type[Addon]]:
    """The named add-ons that wrap evaluation: in the run's order, with any others outermost."""
    kinds = {name: code.part("addon", name) for name in code.names("addon")}
    ordered = [*(stored.get("evaluation_addons") or ()), *kinds]
    return {name: kinds[name] for name in ordered if name in kinds and kinds[name].wraps_evaluation}


def make_evaluation_addons(
    stored: Mapping[str, Any], code: UserCode, given: Mapping[str, Any]
) -> list[Addon]:
    """Make those add-ons. The options that are `given` override those of the stored run."""
    if not (kinds := list(evaluation_addons(stored, code).values())):
        return []
    options = dict(stored.get("part_options") or {})
    options |= {name: given[name] for name in part_fields(kinds) if name in given}
    config = TrainConfig.pick({**stored, "part_options": options})
    return [_checked(kind)(config) for kind in kinds]


def wrappers_of(
    addons: Sequence[Addon], stream: Callable[[str], np.random.Generator], *, evaluating: bool
) -> list[Callable[[VecEnv], VecEnv]]:
    """The add-ons' wrappers, innermost first. `stream` gives each a random stream by its name."""
    chosen = _in_effect(addons, evaluating=evaluating)
    return [partial(wrap, addon, stream(key_of(addon))) for addon in chosen]


def logit_hooks(addons: Sequence[Addon], *, evaluating: bool) -> list[Hook]:
    return hooks_named("action_logits", _in_effect(addons, evaluating=evaluating))


def hooks_named(name: str, addons: Sequence[Addon]) -> list[Hook]:
    """That hook of each add-on that has its own."""
    having = [addon for addon in addons if overrides(addon, name)]
    return [Hook(f"{type(addon).__name__}.{name}", getattr(addon, name)) for addon in having]


def wrapped_spaces(source: EnvConfig | VecEnv, addons: Sequence[Addon]) -> Spaces:
    """The spaces that the network sees. Only a wrapper that evaluation has too may change them."""
    wrappers = wrappers_of(addons, lambda _: np.random.default_rng(0), evaluating=True)
    if not isinstance(source, EnvConfig):
        return wrapped(EpisodeMonitor(source), wrappers).spaces if wrappers else source.spaces
    spaces = spaces_of(source, render=getattr(source, "video_best", False))
    if not wrappers:
        return spaces
    with closing(make_env(source, len(source.games), 0)) as env:
        return wrapped_spaces(env, addons)


def _in_effect(addons: Sequence[Addon], *, evaluating: bool) -> list[Addon]:
    return [addon for addon in addons if addon.wraps_evaluation or not evaluating]


def wrap(part: Part, rng: np.random.Generator, env: VecEnv) -> VecEnv:
    """Call a part's `wrap_env`, and check the result."""
    result, hook = part.wrap_env(env, rng=rng), f"{type(part).__name__}.wrap_env"
    if not isinstance(result, EnvWrapper):
        raise UsageError(f"{hook} must return an EnvWrapper, not {type(result).__name__}")
    if not {"env", "rng", "state"} <= vars(result).keys() and result is not env:
        raise UsageError(f"{type(result).__name__}.__init__ must call super().__init__(env, rng)")
    for wrapper in wrappers_around(result):
        if wrapper is env:
            break
        kind: type = type(wrapper)
        require_spelling(kind)
    return result


def _checked(kind: Any) -> Any:
    """Refuse a class whose names are misspelt or taken."""
    require_spelling(kind)
    if taken := options_of(kind).keys() & _TAKEN:
        raise UsageError(f"the option {min(taken)} of {kind.__name__} is taken: rename it")
    return kind


def _make_part(spec: RunSpec, flag: str, name: str) -> Any:
    part, typed = _checked(spec.code.part(flag, name))(spec.config), f"--{flag} {name}"
    for member in ("needs", "unsupported"):
        if isinstance(value := getattr(part, member), str):
            raise UsageError(f"{type(part).__name__}.{member} must be a tuple: write ({value!r},)")
    if odd := [entry for entry in part.needs if entry not in _NEEDS]:
        raise UsageError(f"{typed} needs {odd[0]!r}, which is not one of {', '.join(_NEEDS)}")
    for setting in part.unsupported:
        if setting not in FLAGS:
            raise UsageError(
                f"{type(part).__name__}.unsupported has {setting!r}, which is not a flag of "
                f"train{nearest(setting, FLAGS)}"
            )
        value, has_trained = getattr(spec.config, setting), bool(spec.earlier_stages)
        if value != spec.defaults.get(setting, getattr(TrainConfig, setting)) and not has_trained:
            raise UsageError(f"--{setting} {value} is not allowed with {typed}")
    try:
        part.check()
    except ValueError as error:
        raise UsageError(f"{typed} is not allowed: {error}") from None
    return part
