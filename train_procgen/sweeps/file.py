"""Reads a sweep file, and lists the runs that it describes."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import product
from math import prod
from pathlib import Path
from typing import Any, NamedTuple

from train_procgen.errors import UsageError
from train_procgen.settings.environment import EnvConfig
from train_procgen.settings.evaluation import DEFAULT_NAME, AgentConfig, EvaluateConfig
from train_procgen.settings.games import GAMES
from train_procgen.settings.kinds import Several, Whole, require_utf8
from train_procgen.settings.options import option
from train_procgen.settings.protocol import PLAYING_FLAGS
from train_procgen.settings.resolve import combine
from train_procgen.settings.spelling import nearest
from train_procgen.settings.training import FLAGS
from train_procgen.storage.settings_file import as_typed, read_toml

_KEYS = ("log_dir", "games", "seeds", "ranks", "settings", "methods", "evaluate", "slurm")
_SET_BY_THE_SWEEP = {
    "env_name": "use games",
    "seed": "use seeds",
    "label": "it is the method's name",
    "log_dir": "it goes above the first table",
    "games": "it goes above the first table. A game's own settings go in [methods.NAME.games.GAME]",
    "seeds": "it goes above the first table",
    "was": "it goes directly under a method's name",
    "resume": "a sweep always resumes",
    "accept_code_change": "it is a flag of the sweep command",
}
_RANKS = option(1, Whole(1, 100_000), "the ranks of each run")
_RANKS.name = "ranks"
EVALUATE_FLAGS = EvaluateConfig.fields() | AgentConfig.fields() | EnvConfig.fields()
_PROTOCOL = (*PLAYING_FLAGS, "checkpoint")
_TASK = ("addon", "levels", *EnvConfig.names())  # only an evaluation with a name may change these
_MOST_RUNS = 10_000


@dataclass(frozen=True)
class SweepRun:
    name: str  # its folder within the sweep's
    folder: Path
    settings: dict[str, Any]  # the train command's flags
    ranks: int
    evaluations: dict[str, dict[str, Any]]  # the evaluate command's flags, by name
    formers: tuple[Path, ...] = ()  # the folders that it may have had under the names of `was`

    @property
    def method_folder(self) -> Path:
        return self.folder.parent.parent


@dataclass(frozen=True)
class Sweep:
    path: Path
    log_dir: Path
    runs: list[SweepRun]  # a whole seed comes before the next, so that a table fills early
    slurm: dict[str, Any]  # options of sbatch

    @property
    def labels(self) -> list[str]:
        return list(dict.fromkeys(run.settings["label"] for run in self.runs))


class _Method(NamedTuple):
    label: str
    settings: dict[str, Any]
    by_game: dict[str, dict[str, Any]]  # what some games override
    formers: list[str]  # the labels that it may have had


@contextmanager
def within(place: object) -> Iterator[None]:
    """Say where an error is, and name settings as a file does, without a flag's dashes."""
    try:
        yield
    except UsageError as error:
        raise UsageError(f"{place}: {error.without_dashes()}") from None


def read_sweep(path: Path) -> Sweep:
    content = read_toml(path)
    with within(path):
        if unknown := content.keys() - set(_KEYS):
            key = min(unknown)
            hint = ": it goes under [settings]" if key in FLAGS else nearest(key, _KEYS)
            raise UsageError(f"{key} is not one of {', '.join(_KEYS)}{hint}")
        if missing := [key for key in ("log_dir", "games", "seeds") if key not in content]:
            raise UsageError(f"{missing[0]} is missing. It goes above the first table")
        log_dir = Path(as_typed({"log_dir": content["log_dir"]})["log_dir"])
        games = _distinct(
            "games", "env_name", GAMES if content["games"] == "all" else content["games"]
        )
        if not isinstance(content["seeds"], list):
            raise UsageError("seeds must be a list, such as [0, 1, 2]")
        seeds, evaluations = _distinct("seeds", "seed", content["seeds"]), _evaluations(content)
        methods = _methods(content, _MOST_RUNS // (len(games) * len(seeds)))
        runs, in_use = [], {_folder_name(method.label).casefold() for method in methods}
        for seed, game, (label, settings, by_game, formers) in product(seeds, games, methods):
            place = f"{_folder_name(game)}/seed-{seed}"
            name = f"{_folder_name(label)}/{place}"
            require_utf8(name)
            own = combine([settings, by_game.get(game, {})])
            own |= {"env_name": game, "seed": seed, "label": label}
            if start := own.get("load_path"):
                own["load_path"] = start.replace("{game}", game).replace("{seed}", str(seed))
            own["log_dir"], ranks = str(log_dir / name), own.pop("ranks", 1)
            others = in_use - {_folder_name(label).casefold()}
            free = (each for each in map(_folder_name, formers) if each.casefold() not in others)
            was = tuple(log_dir / each / place for each in free)
            runs.append(SweepRun(name, log_dir / name, own, ranks, evaluations, was))
        for name, count in Counter(run.name.casefold() for run in runs).items():
            if count > 1:
                raise UsageError(f"{count} runs would share the folder {name}: rename a method")
        return Sweep(path, log_dir, runs, _table(content, "slurm"))


def _table(content: Mapping[str, Any], key: str) -> dict[str, Any]:
    if not isinstance(table := content.get(key, {}), dict):
        raise UsageError(f"{key} must be a table, which begins with a line in square brackets")
    return table


def _distinct(key: str, setting: str, values: Any) -> list[Any]:
    with within(key):
        listed = values if isinstance(values, list | tuple) else [values]
        checked = [as_typed({setting: value})[setting] for value in listed]
        if not checked or len(set(checked)) < len(checked):
            raise UsageError("give at least one, and none twice")
    return checked


def _evaluations(content: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    """The keys of [evaluate] make the default evaluation. Each table in it adds to those keys."""
    tables = {k: v for k, v in _table(content, "evaluate").items() if isinstance(v, dict)}
    shared = {k: v for k, v in _table(content, "evaluate").items() if k not in tables}
    with within("[evaluate]"):
        if unknown := shared.keys() - set(_PROTOCOL):
            key = min(unknown)
            hint = ". Another task needs a name: [evaluate.NAME]" if key in _TASK else ""
            raise UsageError(f"{key} is not one of {', '.join(_PROTOCOL)}{hint}")
        evaluations = {DEFAULT_NAME: _evaluation(DEFAULT_NAME, shared)}
    for name, table in tables.items():
        with within(f"[evaluate.{name}]"):
            if name == DEFAULT_NAME:
                raise UsageError("its keys go directly under [evaluate]")
            if fixed := table.keys() & {*FLAGS, *EVALUATE_FLAGS} - {*_PROTOCOL, *_TASK}:
                raise UsageError(f"{min(fixed)} cannot be set here")
            evaluations[name] = _evaluation(name, shared | table)
    return evaluations


def _evaluation(name: str, table: Mapping[str, Any]) -> dict[str, Any]:
    if table.get("checkpoint") == "best":
        raise UsageError("a sweep does not score the best checkpoint: use latest or all")
    return as_typed({**table, "name": name}, EVALUATE_FLAGS)


def _methods(content: Mapping[str, Any], most: int) -> list[_Method]:
    """Each method, once for each point of its grid."""
    shared = {"ranks": content.get("ranks", 1)} | _table(content, "settings")
    tables = _table(content, "methods")
    if not tables:
        raise UsageError("it has no method. [methods.PPO] is one that changes no setting")
    methods: list[_Method] = []
    for name in tables:
        with within(f"the method {name}"):
            own = {k: v for k, v in _table(tables, name).items() if k not in ("games", "was")}
            was = tables[name].get("was", [])
            was = [
                as_typed({"label": n})["label"] for n in (was if isinstance(was, list) else [was])
            ]
            grids, by_game = (_choices(shared), _choices(own)), _by_game(tables[name])
            if len(methods) + prod(len(v) for grid in grids for v in grid.values()) > most:
                raise UsageError(f"the sweep has more than the limit of {_MOST_RUNS:,} runs")
            # Points of a shared grid that the method overrides all come out alike, and count once.
            merged = (combine(layers) for layers in product(*map(_points, grids)))
            points = list({repr(point): point for point in merged}.values())
            varied = [k for k in grids[0] | grids[1] if len({str(p.get(k)) for p in points}) > 1]
            for point in points:
                suffix = "".join(f", {k} {_spell(point[k])}" for k in varied if k in point)
                label = as_typed({"label": name + suffix})["label"]
                formers = [*(former + suffix for former in was), *was]
                methods.append(_Method(label, point, by_game, list(dict.fromkeys(formers))))
    return methods


def _by_game(method: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    tables, by_game = _table(method, "games"), {}
    for game in tables:
        with within(f"games.{game}"):
            [settings, *others] = _points(_choices(_table(tables, game)))
            if others:
                raise UsageError("a game's own settings cannot be a grid")
            by_game[as_typed({"env_name": game})["env_name"]] = settings
    return by_game


def _choices(table: Mapping[str, Any]) -> dict[str, list[Any]]:
    """Each setting's values. A list is a grid, unless the setting itself takes a list."""
    choices = {}
    for key, value in table.items():
        if key in _SET_BY_THE_SWEEP:
            raise UsageError(f"{key} cannot be set here: {_SET_BY_THE_SWEEP[key]}")
        if isinstance(value, dict):
            raise UsageError(f'{key} is a table. A name with a dot needs quotes: [methods."a.b"]')
        takes_a_list = key in FLAGS and isinstance(FLAGS[key].metadata["kind"], Several)
        is_grid = isinstance(value, list) and (
            key == "preset" or not takes_a_list or all(isinstance(item, list) for item in value)
        )
        if value == []:
            raise UsageError(f"{key} has an empty list")
        typed = [
            as_typed({key: v}, FLAGS | {"ranks": _RANKS}) for v in (value if is_grid else [value])
        ]
        [name] = typed[0]
        choices[name] = [each[name] for each in typed]
    return choices


def _points(choices: Mapping[str, list[Any]]) -> list[dict[str, Any]]:
    """Every combination of the settings' values."""
    return [dict(zip(choices, values, strict=True)) for values in product(*choices.values())]


def _spell(value: Any) -> str:
    if isinstance(value, tuple):
        return " ".join(map(_spell, value))
    return f"{value:.12g}" if isinstance(value, float) else str(value)


def _folder_name(label: str) -> str:
    return re.sub(r"[^\w.+-]+", "-", label).strip("-.") or "method"
