"""Scores stored agents on their ranges of levels, and reports gaps and means over seeds."""

import json
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from train_procgen.config.plan import BUDGETS
from train_procgen.config.scoring import EvaluateConfig
from train_procgen.config.training import TrainConfig
from train_procgen.evaluation.actors import Plain
from train_procgen.evaluation.episodes import Episode
from train_procgen.evaluation.levels import plan_episodes
from train_procgen.evaluation.scores import difference, estimate, returns_of, score
from train_procgen.jobs.stage import Stage, identify
from train_procgen.jobs.subjects import Subject
from train_procgen.runs.exports import write_csv, write_json
from train_procgen.terminal.results import show_evaluation

Entry = dict[str, Any]

# Two runs that agree in these are the same experiment, whatever their seeds.
_EXPERIMENT = [*TrainConfig.experiment_names(), *BUDGETS]


def evaluate(stage: Stage, subjects: Sequence[Subject], config: EvaluateConfig) -> None:
    played = []
    for subject in subjects:
        actor = Plain(stage.agent_of(subject), deterministic=stage.config.deterministic)
        sets = []
        for levels in subject.level_sets:
            tasks = plan_episodes(levels, config.episodes, stage.config.seed)
            sets.append(stage.play(f"{subject.run}, {levels.name} levels", tasks, actor))
        played.append(sets)
    if not stage.world.is_root:
        return
    pairs = list(zip(subjects, played, strict=True))
    report = {
        "results": [entry for pair in pairs for entry in _results(*pair)],
        "gaps": [_gap(*pair) for pair in pairs],
        "summaries": _summaries(pairs, same_update=stage.config.checkpoint != "best"),
        "method": stage.method(),
    }
    show_evaluation(report)
    if config.json:
        write_json(Path(config.json), report)
    if config.csv:
        write_csv(Path(config.csv), [row for pair in pairs for row in _episode_rows(*pair)])


def _results(subject: Subject, sets: list[list[Episode]]) -> list[Entry]:
    entries, mode = [], subject.env.distribution_mode
    for levels, episodes in zip(subject.level_sets, sets, strict=True):
        entry = identify(subject, levels) | vars(score(episodes, mode))
        if len(games := dict.fromkeys(episode.game for episode in episodes)) > 1:
            entry["by_game"] = {
                game: vars(score([e for e in episodes if e.game == game], mode)) for game in games
            }
        entries.append(entry)
    return entries


def _gap(subject: Subject, sets: list[list[Episode]]) -> Entry:
    """The mean return on training levels less that on unseen ones, or why there is none."""
    entry = {"run": subject.run, "update": subject.checkpoint.update}
    if subject.no_gap:
        return entry | {"gap": None, "reason": subject.no_gap}
    gap, low, high = difference(*map(returns_of, sets))
    return entry | {"gap": gap, "ci_low": low, "ci_high": high}


def _summaries(
    pairs: list[tuple[Subject, list[list[Episode]]]], *, same_update: bool
) -> list[Entry]:
    """Over runs that differ only in seed. The interval is over the runs' means."""
    groups: dict[str, dict[int, tuple[Subject, list[float]]]] = defaultdict(dict)
    for subject, sets in pairs:
        settings = subject.checkpoint.settings
        if settings.get("seed") is not None:
            update = subject.checkpoint.update if same_update else None
            # A checkpoint from before an option existed was made with its default.
            setup = [settings.get(name, getattr(TrainConfig, name)) for name in _EXPERIMENT]
            key = json.dumps([update, *setup])
            means = [estimate(returns_of(episodes)).mean for episodes in sets]
            groups[key].setdefault(settings["seed"], (subject, means))
    entries = []
    for group in (group for group in groups.values() if len(group) > 1):
        members = [subject for subject, _ in group.values()]
        columns = {
            levels.name: [means[index] for _, means in group.values()]
            for index, levels in enumerate(members[0].level_sets)
        }
        if not members[0].no_gap:
            columns["gap"] = [train - test for _, (train, test) in group.values()]
        for name, values in columns.items():
            mean, low, high = estimate(values)
            entries.append(
                {
                    "runs": [member.run for member in members],
                    "seeds": list(group),
                    "update": members[0].checkpoint.update if same_update else None,
                    "levels": name,
                    "mean_return": mean,
                    "ci_low": low,
                    "ci_high": high,
                }
            )
    return entries


def _episode_rows(subject: Subject, sets: list[list[Episode]]) -> list[Entry]:
    return [
        {
            "run": Path(subject.run),
            "update": subject.checkpoint.update,
            "levels": levels.name,
            "game": episode.game,
            "level": episode.level,
            "return": episode.total,
            "length": episode.length,
            "won": None if episode.won is None else int(episode.won),
        }
        for levels, episodes in zip(subject.level_sets, sets, strict=True)
        for episode in episodes
    ]
