"""What the options of an evaluation ask for, given the settings of the run that is to play."""

from collections.abc import Mapping
from typing import Any

from train_procgen.errors import UsageError
from train_procgen.methods.parts import evaluation_addons
from train_procgen.settings.environment import EnvConfig
from train_procgen.settings.evaluation import DEFAULT_NAME, AgentConfig, EvaluateConfig
from train_procgen.settings.games import LEVEL_LIMIT
from train_procgen.settings.options import convert
from train_procgen.settings.protocol import Protocol
from train_procgen.settings.resolve import part_fields
from train_procgen.settings.user_code import UserCode, code_in

LEVEL_FLAGS = ("start_level", "num_levels")


def played_env(
    stored: Mapping[str, Any], given: Mapping[str, Any], levels: Mapping[str, int]
) -> EnvConfig:
    """The run's environment on `levels`, if there are any, overridden by the `given` options."""
    if given.get("levels") and given.keys() & set(LEVEL_FLAGS):
        raise UsageError("--levels and a range of levels both choose what to play: give only one")
    inherited = {name: value for name, value in stored.items() if name not in LEVEL_FLAGS}
    fixed_level = {**stored, **given}.get("distribution_mode") == "exploration"
    if not fixed_level and given.get("num_levels") != 0:
        inherited |= levels or (stored if stored.get("num_levels") else {})
    env = EnvConfig.pick({**inherited, **given})
    if env.start_level and not env.num_levels:  # Procgen would ignore the start
        return env.on_levels(env.start_level, LEVEL_LIMIT - env.start_level)
    return env


def require_fitting_addons(run: object, stored: Mapping[str, Any], code: UserCode) -> None:
    """Refuse to leave out a wrapper that the run needs, or to name one that would do nothing."""
    named = set(code.names("addon"))
    if missing := set(stored.get("evaluation_addons") or ()) - named:
        raise UsageError(
            f"{run} was trained inside a wrapper that its scores need, and loading a checkpoint "
            f"never imports code: pass --addon {min(missing)} again"
        )
    if idle := named - {*evaluation_addons({}, code), *(stored.get("addon") or ())}:
        name = min(idle)
        raise UsageError(f"--addon {name} would have no effect: it does not set wraps_evaluation")


def protocol_for(given: Mapping[str, Any], *, changes_game: bool = False) -> Protocol:
    """An evaluation with a name of its own may have a task of its own, so it records that task."""
    code, is_named = UserCode(given), given.get("name", DEFAULT_NAME) != DEFAULT_NAME
    addons, fields = list(evaluation_addons({}, code)), part_fields(code.parts)
    # Naming the run's own environment again, so that its module is imported, changes nothing.
    names = (*EnvConfig.names(), "levels")
    game = {n: given[n] for n in names if given.get(n) is not None and not code_in(given[n])}
    task = {
        "addons": addons,
        "addon_options": {n: convert(field, given[n]) for n, field in fields.items() if n in given},
        "addon_code": {n: code.digests().get("addon", {}).get(n) for n in addons if is_named},
        "game_options": game if is_named or changes_game else {},
    }
    episodes = convert(
        EvaluateConfig.fields()["episodes"], given.get("episodes", EvaluateConfig.episodes)
    )
    return Protocol.of(vars(AgentConfig.pick(given)) | task | {"episodes": episodes})
