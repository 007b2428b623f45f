"""Describes other programs' runs, whose logs record no settings.

Flags say what they are. Without a flag, a game's or a preset's name in the path is used.
"""

import os
import re
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path

from train_procgen.analysis.log_file import LogFile
from train_procgen.analysis.options import ReadingConfig
from train_procgen.analysis.published import paper_levels
from train_procgen.analysis.series import TEST, TRAIN, Run
from train_procgen.errors import UsageError
from train_procgen.settings.games import GAMES
from train_procgen.settings.identity import Experiment
from train_procgen.settings.presets import PRESETS
from train_procgen.settings.training import ExperimentConfig
from train_procgen.storage.lookup import Report

LEVELS_ARE_A_GUESS = "their numbers of levels"
_SPLIT = re.compile(r"(?:^|[-_])(train|test|rank\d+)$")
_GAME = re.compile(rf"(?<![a-z])({'|'.join(GAMES)})(?![a-z])", re.IGNORECASE)
_SEED = re.compile(r"(?<![a-z])(run|seed|s)[-_= ]?\d+|(?<![^/])\d(?![^/])", re.IGNORECASE)


def split_of(file: Path) -> tuple[Path, str]:
    """The name that a run's training and test logs share, and which of them this file is."""
    found = _SPLIT.search(file.stem)
    split = TEST if found and found[1] != "train" else TRAIN
    return file.with_name(_SPLIT.sub("", file.stem) or "progress"), split


class ForeignRuns:
    def __init__(self, config: ReadingConfig, all_logs: Mapping[Path, dict[str, LogFile]]) -> None:
        self._config = config
        self._is_restricted = config.restrict_training_set or any(
            TEST in logs and not logs[TEST].counts_all_learners for logs in all_logs.values()
        )
        self._guesses: dict[str, list[str]] = defaultdict(list)  # the runs that each is about

    def describe(self, stem: Path, logs: dict[str, LogFile]) -> Run:
        config, name = self._config, str(stem.parent if stem.name == "progress" else stem)
        parts = Path(os.path.relpath(stem.parent)).parts
        names = [stem.name, *reversed(parts), stem.resolve().parent.name]
        games = next((found for each in names if (found := _GAME.findall(each))), [])
        by_path: dict[str, object] = {"env_name": ",".join(dict.fromkeys(games)).lower() or None}
        if preset := next((PRESETS[key] for each in names for key in PRESETS if key in each), None):
            by_path |= {
                "distribution_mode": preset.distribution_mode,
                "num_levels": preset.num_levels,
            }
            if _GAME.search(stem.name):  # OpenAI's own layout, and so their number of learners
                by_path["learners"] = preset.global_envs // ExperimentConfig.num_envs

        def settle(flag: str) -> object:
            given, guess = getattr(config, flag), by_path.get(flag)
            if None not in (given, guess) and given != guess:
                self._guesses[f"--{flag} {given} is used, though the path says {guess}"] += [name]
            return guess if given is None else given

        game, mode, levels, learners = map(
            settle, ("env_name", "distribution_mode", "num_levels", "learners")
        )
        if not game:
            raise UsageError("it does not record its game: give --env_name")
        if not learners and not all(log.counts_all_learners for log in logs.values()):
            self._guesses["one learner is assumed, unless you give --learners"] += [name]
        is_a_guess = levels is None and not config.restrict_training_set
        if levels is None:
            levels = paper_levels(mode and str(mode), self._is_restricted)  # type: ignore[arg-type]
        own_name = str(stem.with_name(stem.name.removeprefix("progress") or "_"))
        if game == by_path["env_name"]:  # or runs of different games would become seeds
            own_name = _GAME.sub("", own_name)
        source = "/".join(
            filter(None, (p.strip("-_ .") for p in _SEED.sub("", own_name).split("/")))
        )
        setup = {"logs": source or "other logs", "distribution_mode": mode, "num_levels": levels}
        experiment = Experiment(setup, str(game), doubts=(LEVELS_ARE_A_GUESS,) * is_a_guess)
        return Run(name, experiment, {}, logs=logs, learners=int(str(learners or 1)))

    def tell_guesses(self, report: Report) -> None:
        for guess, names in self._guesses.items():
            report(f"warning: for {some_of(names)}, {guess}")


def some_of(names: list[str]) -> str:
    return " and ".join(names) if len(names) < 3 else f"{names[0]} and {len(names) - 1} other runs"
