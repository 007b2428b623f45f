"""Reads the train command's settings from TOML, or from the config.json of a run."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import tomli

from train_procgen.errors import UsageError
from train_procgen.methods import ALGORITHMS
from train_procgen.methods.assembly import built_in_options, user_options
from train_procgen.settings.kinds import Several
from train_procgen.settings.options import convert
from train_procgen.settings.plan import BUDGETS, LEARNER, assign_roles, split_envs, with_preset
from train_procgen.settings.training import DERIVED, TrainConfig
from train_procgen.settings.user_code import CODE_FLAGS, UserCode
from train_procgen.storage.files import read_at_most
from train_procgen.storage.record import read_metadata

FIELDS = {f.name: f for f in dataclasses.fields(TrainConfig) if f.name not in DERIVED}
_ALIASES = {f.metadata["alias"]: name for name, f in FIELDS.items() if f.metadata["alias"]}
_OF_ONE_RUN = ("log_dir", "resume", "max_hours", "preset", "timesteps_per_proc", *DERIVED)


def read_toml(path: Path) -> dict[str, Any]:
    try:
        return tomli.loads(read_at_most(path, 1).decode("utf-8-sig"))
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror or error}") from None
    except UnicodeDecodeError:
        raise UsageError(f"cannot read {path}: it is not UTF-8 text") from None
    except (ValueError, RecursionError) as error:
        hint = '. Text needs straight quotation marks, as in "easy"' * (
            "Invalid value" in str(error)
        )
        raise UsageError(f"cannot read {path}: {error}{hint}") from None


def as_typed(
    table: Mapping[str, Any], fields: Mapping[str, dataclasses.Field[Any]] = FIELDS
) -> dict[str, Any]:
    """Check a table's values as if they had been typed as flags. Options of parts stay text."""
    settings = {}
    for key, value in table.items():
        name = _ALIASES.get(key, key)
        if name in settings or name in DERIVED or isinstance(value, dict):
            raise UsageError(f"{key} is {'given twice' if name in settings else 'not a setting'}")
        typed = [str(item) for item in value] if isinstance(value, list) else str(value)
        if name in fields and isinstance(fields[name].metadata["kind"], Several):
            typed = typed if isinstance(typed, list) else [typed]
        elif isinstance(typed, list):
            raise UsageError(f"{key} takes one value, and not the list {value}")
        settings[name] = convert(fields[name], typed) if name in fields else typed
    return settings


def overridden(lower: Mapping[str, Any], upper: Mapping[str, Any]) -> dict[str, Any]:
    """`upper` on top of `lower`. Either way of giving the budget replaces both."""
    replaced = BUDGETS if upper.keys() & set(BUDGETS) else ()
    return {name: value for name, value in lower.items() if name not in replaced} | dict(upper)


def beneath_flags(typed: Mapping[str, Any], ranks: int) -> dict[str, Any]:
    """The flags on top of the settings in the file that --config names, if it is given."""
    flags = {name: value for name, value in typed.items() if name != "config"}
    if not (name := typed.get("config")):
        return flags
    path = Path(name, "config.json") if Path(name).is_dir() else Path(name)
    is_a_run = path.suffix.lower() == ".json"
    table = {} if is_a_run else read_toml(path)
    try:
        settings = _of_a_run(path, flags, ranks) if is_a_run else as_typed(table)
    except UsageError as error:
        raise UsageError(f"--config {name}: {error}") from None
    # A typed preset stands for its flags, and so is on top too.
    by_preset = with_preset({"preset": flags.get("preset")}, 1).keys() - {"preset"}
    by_preset |= set(BUDGETS) if by_preset & set(BUDGETS) else set()
    return overridden({k: v for k, v in settings.items() if k not in by_preset}, flags)


def _of_a_run(path: Path, flags: Mapping[str, Any], ranks: int) -> dict[str, Any]:
    """What a run changed from the defaults, with its global batch and budget on these ranks."""
    stored = read_metadata(path)
    if stored.made_by != "train":
        raise UsageError(f"{stored.made_by}() wrote it, and its environment is not stored")
    UserCode(flags).require_named_again("it", stored.settings, *CODE_FLAGS)
    plan, config = stored.plan(), stored.plan().config
    defaults = ALGORITHMS[config.algorithm].defaults if config.algorithm in ALGORITHMS else None
    settings = {
        name: value
        for name, value in config.as_dict().items()
        if name not in _OF_ONE_RUN
        and (defaults is None or value != defaults.get(name, getattr(TrainConfig, name)))
        and not (value is None and getattr(TrainConfig, name) is None)
    }
    roles = assign_roles(ranks, flags.get("test_worker_interval", config.test_worker_interval))
    if "num_envs" not in flags:
        settings["num_envs"] = split_envs(
            config.num_envs * plan.learners, roles.count(LEARNER), "it"
        )
    parts = user_options(flags)
    parts["built in"] = built_in_options().get(flags.get("algorithm", config.algorithm), {})
    in_use = {name for fields in parts.values() for name in fields}
    return settings | {k: v for k, v in (config.part_options or {}).items() if k in in_use}
