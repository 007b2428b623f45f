"""Scores stored agents on their ranges of levels, and reports gaps and means over seeds."""

import json
from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from train_procgen.evaluation.actors import Actor
from train_procgen.evaluation.episodes import Episode
from train_procgen.evaluation.evaluator import Evaluator
from train_procgen.evaluation.levels import plan_episodes
from train_procgen.evaluation.scores import difference, estimate, returns_of, score
from train_procgen.evaluation.targets import Source, Target
from train_procgen.evaluation.trajectories import RecordingActor
from train_procgen.settings.evaluation import EvaluateConfig
from train_procgen.settings.identity import as_seeds, identity
from train_procgen.storage.evaluations import provenance, store_evaluations
from train_procgen.storage.outputs import require_empty, write_csv, write_json

Entry = dict[str, Any]
Played = tuple[Target, list[list[Episode]]]  # the episodes of each of its ranges of levels


def evaluate(
    evaluator: Evaluator,
    sources: Sequence[Source],
    *,
    keep_trajectories: bool = False,
    show: Callable[[Entry], None] = lambda _: None,
) -> Entry:
    """Do all of the evaluate command, and of `evaluate_policy`. All ranks call this together.

    The root gets the report, which has a row for each episode under "episodes".
    """
    config, world = EvaluateConfig.pick(evaluator.given), evaluator.world
    folder = Path(config.trajectories) if config.trajectories else None
    if folder:
        world.from_root(lambda: require_empty("trajectories", str(folder)))
    targets, pairs = evaluator.open(sources, {"json": config.json, "csv": config.csv}), []
    for number, (target, policy) in enumerate(evaluator.each(targets)):
        how, sets = (policy, evaluator.config, evaluator.addons(target)), []
        for levels in target.level_sets:
            actor = Actor(*how)
            if folder or keep_trajectories:
                actor = RecordingActor(*how, folder, f"{number}-{levels.name}")
            tasks = plan_episodes(levels, config.episodes, evaluator.config.seed)
            sets.append(evaluator.play(f"{target.run}, {levels.name} levels", tasks, actor))
        pairs.append((target, sets))
        if config.store and target.record and world.is_root:
            run_folder, results = target.path.parent.parent, _results(target, sets)
            store_evaluations(run_folder, target.record, results, evaluator.method(), config.name)
    if not world.is_root:
        return {}
    report = {
        "results": [e | provenance(t.record) for t, sets in pairs for e in _results(t, sets)],
        "gaps": [_gap(*pair) for pair in pairs],
        "summaries": _summaries(pairs, same_update=evaluator.config.checkpoint != "best"),
        "method": evaluator.method(),
    }
    rows = [row for pair in pairs for row in _episode_rows(*pair)]
    try:  # the files come first, and the table is shown even if one cannot be written
        if config.json:
            write_json(Path(config.json), report)
        if config.csv:
            flat = [{k: v for k, v in row.items() if not isinstance(v, dict)} for row in rows]
            write_csv(Path(config.csv), flat)
    finally:
        show(report)
    return report | {"episodes": rows}


def _results(target: Target, sets: list[list[Episode]]) -> list[Entry]:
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


def _gap(target: Target, sets: list[list[Episode]]) -> Entry:
    """The mean return on training levels minus that on unseen ones, or why there is no gap."""
    entry = {"run": target.run, "update": target.update}
    if target.no_gap:
        return entry | {"gap": None, "reason": target.no_gap}
    gap, low, high = difference(*map(returns_of, sets))
    return entry | {"gap": gap, "ci_low": low, "ci_high": high}


def _seed_groups(pairs: list[Played], *, same_update: bool) -> list[list[Played]]:
    """Seeds of one experiment and game, which were also played at the same point of training."""
    groups: dict[str, list[Played]] = defaultdict(list)
    for target, sets in pairs:
        if target.settings.get("seed") is not None:
            its, config = identity(target.spec), target.spec.config
            chosen_by = [config.eval_interval, config.eval_episodes, config.best_by]
            when = target.update if same_update else [target.spec.updates, *chosen_by]
            groups[json.dumps([its.key, its.game, when, target.no_gap])].append((target, sets))
    return [
        as_seeds(g, lambda pair: (pair[0].run, identity(pair[0].spec))) for g in groups.values()
    ]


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


def _episode_rows(target: Target, sets: list[list[Episode]]) -> list[Entry]:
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
