"""Describes other programs' runs, whose logs record no settings.

What a file says of its rows comes first, then the flags, and then the names of games and presets in
its path.
"""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from train_procgen.analysis.frame import Description
from train_procgen.analysis.log_file import Labels, Log
from train_procgen.analysis.options import ReadingConfig
from train_procgen.analysis.published import paper_levels
from train_procgen.errors import UsageError
from train_procgen.settings.games import GAMES
from train_procgen.settings.identity import Setup
from train_procgen.settings.presets import PRESETS

_ENVS_PER_LEARNER = 64  # in OpenAI's published runs
GAME = re.compile(rf"(?<![a-z])({'|'.join(GAMES)})(?![a-z])", re.IGNORECASE)
# A larger number after "run" or "s" may be a setting, such as the number of levels.
_SEED = re.compile(
    r"(?<![a-z])(seed[-_= ]?\d+|(run|s)[-_= ]?0*\d(?![\da-z]|\.\d))|(?<![^/])\d(?![^/])",
    re.IGNORECASE,
)


def run_name(stem: Path, labels: Labels) -> str:
    path = str(stem.parent if stem.name == "progress" else stem)
    said = ", ".join(
        filter(None, [labels.method, labels.game, labels.seed and f"seed {labels.seed}"])
    )
    return f"{path} ({said})" if said else path


def describe_other_run(
    stem: Path, labels: Labels, logs: Mapping[str, Log], config: ReadingConfig
) -> tuple[Description, list[str]]:
    """Return the run's description, and warnings about what is assumed."""
    in_path, warnings = _settings_in_path(stem), []
    flags = {name: value for name, value in config.as_dict().items() if value is not None}
    for name, guess in in_path.items():
        if flags.get(name, guess) != guess:
            warnings.append(f"--{name} {flags[name]} is used, though the path says {guess}")
    settings: dict[str, Any] = in_path | flags | ({"env_name": labels.game} if labels.game else {})
    if flags.get("env_name", settings.get("env_name")) != settings.get("env_name"):
        warnings.append(f"--env_name {config.env_name} is not used, as the file records its game")
    if "env_name" not in settings:
        raise UsageError("it does not record its game: give --env_name")
    if "learners" not in settings and not all(log.counts_all_learners for log in logs.values()):
        warnings.append("one learner is assumed, unless you give --learners")

    game, mode = settings["env_name"], settings.get("distribution_mode")
    levels = paper_levels(mode) if config.restrict_training_set else None
    description = Description(
        Setup({"distribution_mode": mode, "num_levels": settings.get("num_levels", levels)}),
        game,
        seed=int(labels.seed) if labels.seed.isdecimal() else None,
        label=labels.method or _title(stem, without_game=game == in_path.get("env_name")),
        name=run_name(stem, labels),
        kind="named" if labels.method else "other",
        logs={split: its.over_learners(settings.get("learners", 1)) for split, its in logs.items()},
    )
    return description, warnings


def _settings_in_path(stem: Path) -> dict[str, Any]:
    """The settings that the names of the file and its folders imply. The nearest name counts."""
    folders = Path(os.path.relpath(stem.parent)).parts
    names = [stem.name, *reversed(folders), stem.resolve().parent.name]
    settings: dict[str, Any] = {}
    if games := next(filter(None, map(GAME.findall, names)), None):
        settings["env_name"] = ",".join(dict.fromkeys(games)).lower()
    if preset := next((PRESETS[key] for name in names for key in PRESETS if key in name), None):
        settings |= {"distribution_mode": preset.distribution_mode, "num_levels": preset.num_levels}
        if GAME.search(stem.name):  # this is OpenAI's layout, so their learners are assumed
            settings["learners"] = preset.global_envs // _ENVS_PER_LEARNER
    return settings


def _title(stem: Path, *, without_game: bool) -> str:
    """The path without the words that differ between the runs of one experiment.

    A game's name stays if a flag overrules it, or runs of different games would become seeds.
    """
    path = str(stem.with_name(stem.name.removeprefix("progress") or "_"))
    path = _SEED.sub("", GAME.sub("", path) if without_game else path)
    return "/".join(filter(None, (part.strip("-_ .") for part in path.split("/")))) or "other logs"
