"""Scores stored agents on their ranges of levels, and reports gaps and means over seeds."""

import json
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from train_procgen.cli.results import show_evaluation
from train_procgen.cli.screen import say
from train_procgen.evaluation.actors import Actor
from train_procgen.evaluation.episodes import Episode
from train_procgen.evaluation.evaluator import Evaluator
from train_procgen.evaluation.levels import plan_episodes
from train_procgen.evaluation.scores import difference, estimate, returns_of, score
from train_procgen.evaluation.targets import EvalTarget
from train_procgen.evaluation.trajectories import TrajectoryRecorder
from train_procgen.settings.evaluation import EvaluateConfig
from train_procgen.settings.identity import Experiment, as_seeds, experiment_of
from train_procgen.settings.plan import BUDGETS
from train_procgen.settings.training import TrainConfig, ValidationConfig
from train_procgen.storage.evaluations import provenance, store_evaluations
from train_procgen.storage.outputs import write_csv, write_json

Entry = dict[str, Any]
Played = tuple[EvalTarget, list[list[Episode]]]  # the episodes of each of its ranges of levels


def evaluate(
    evaluator: Evaluator,
    targets: Sequence[EvalTarget],
    config: EvaluateConfig,
    *,
    keep_trajectories: bool = False,
    show: bool = True,
) -> Entry:
    """Play and write what `config` asks for. Rank 0 gets the report, with a row per episode."""
    pairs, folder = [], Path(config.trajectories) if config.trajectories else None
    for number, (target, agent) in enumerate(evaluator.each(targets)):
        actor, sets = Actor(agent, evaluator.config, evaluator.addons(target)), []
        for levels in target.level_sets:
            tasks = plan_episodes(levels, config.episodes, evaluator.config.seed)
            recorder = TrajectoryRecorder(actor, folder, f"{number}-{levels.name}")
            player = recorder if folder or keep_trajectories else actor
            sets.append(evaluator.play(f"{target.run}, {levels.name} levels", tasks, player))
        pairs.append((target, sets))
        if config.store and target.metadata and evaluator.world.is_root:
            run_folder, results = target.path.parent.parent, _results(target, sets)
            store_evaluations(run_folder, target.metadata, results, evaluator.method())
    if not evaluator.world.is_root:
        return {}
    report = {
        "results": [
            entry | provenance(target.metadata)
            for target, sets in pairs
            for entry in _results(target, sets)
        ],
        "gaps": [_gap(*pair) for pair in pairs],
        "summaries": _summaries(pairs, same_update=evaluator.config.checkpoint != "best"),
        "method": evaluator.method(),
    }
    rows = [row for pair in pairs for row in _episode_rows(*pair)] if config.csv or not show else []
    try:  # the files come first, and the table is shown even if one cannot be written
        if config.json:
            write_json(Path(config.json), report)
        if config.csv:
            flat = [{k: v for k, v in row.items() if not isinstance(v, dict)} for row in rows]
            write_csv(Path(config.csv), flat)
    finally:
        if show:
            show_evaluation(report, [len(sets) for _, sets in pairs])
    return report | {"episodes": rows}


def _results(target: EvalTarget, sets: list[list[Episode]]) -> list[Entry]:
    entries = []
    for levels, episodes in zip(target.level_sets, sets, strict=True):
        entry = target.identify(levels) | vars(score(episodes, levels.env))
        if len(games := dict.fromkeys(episode.game for episode in episodes)) > 1:
            entry["by_game"] = {
                game: vars(score([e for e in episodes if e.game == game], levels.env))
                for game in games
            }
        entries.append(entry)
    return entries


def _gap(target: EvalTarget, sets: list[list[Episode]]) -> Entry:
    """The mean return on training levels minus that on unseen ones, or why there is no gap."""
    entry = {"run": target.run, "update": target.update}
    if target.no_gap:
        return entry | {"gap": None, "reason": target.no_gap}
    gap, low, high = difference(*map(returns_of, sets))
    return entry | {"gap": gap, "ci_low": low, "ci_high": high}


def _experiment(target: EvalTarget) -> Experiment:
    launches = target.metadata.launches if target.metadata else []
    made_by_then = [each for each in launches if each["from_update"] < (target.update or 0)]
    label = (target.metadata or target).settings.get("label")  # it may be newer than the checkpoint
    return experiment_of(target.settings | {"label": label}, made_by_then)


def _seed_groups(pairs: list[Played], *, same_update: bool) -> list[list[Played]]:
    """Seeds of one experiment and game, which were also played at the same point of training."""
    groups: dict[str, list[Played]] = defaultdict(list)
    for target, sets in pairs:
        if target.settings.get("seed") is not None:
            experiment, config = _experiment(target), TrainConfig.pick(target.settings)
            chosen_by = [getattr(config, name) for name in (*BUDGETS, *ValidationConfig.names())]
            when = target.update if same_update else chosen_by
            key = json.dumps([experiment.key, experiment.game, when, target.no_gap])
            groups[key].append((target, sets))
    warnings: list[str] = []
    seeds = [
        as_seeds(group, lambda pair: (pair[0].run, _experiment(pair[0])), warnings.append)
        for group in groups.values()
    ]
    for warning in dict.fromkeys(warnings):
        say(warning)
    return seeds


def _summaries(pairs: list[Played], *, same_update: bool) -> list[Entry]:
    """Average over runs that differ only in seed. The interval is over the runs' means."""
    groups = [
        {t.settings["seed"]: (t, [estimate(returns_of(e)).mean for e in sets]) for t, sets in seeds}
        for seeds in _seed_groups(pairs, same_update=same_update)
    ]
    entries = []
    for group in (group for group in groups if len(group) > 1):
        members = [target for target, _ in group.values()]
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
                    "update": members[0].update if same_update else None,
                    "levels": name,
                    "mean_return": mean,
                    "ci_low": low,
                    "ci_high": high,
                }
            )
    return entries


def _episode_rows(target: EvalTarget, sets: list[list[Episode]]) -> list[Entry]:
    return [
        {
            "run": target.run,
            "update": target.update,
            "levels": levels.name,
            "game": episode.game,
            "level": episode.level,
            "return": episode.total,
            "length": episode.length,
            "won": None if episode.won is None else int(episode.won),
            "capped": int(episode.capped),
            **({} if episode.trajectory is None else {"trajectory": episode.trajectory}),
        }
        for levels, episodes in zip(target.level_sets, sets, strict=True)
        for episode in episodes
    ]
