"""Scores stored agents on their ranges of levels, and reports gaps and means over seeds."""

import json
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from train_procgen.errors import UsageError
from train_procgen.evaluation.actors import Actor
from train_procgen.evaluation.episodes import Episode
from train_procgen.evaluation.evaluator import Evaluator
from train_procgen.evaluation.levels import LevelSet, Task, plan_episodes
from train_procgen.evaluation.scores import (
    difference,
    estimate,
    mark_repeated_layouts,
    mean_over_games,
    score,
)
from train_procgen.evaluation.targets import Source, Target
from train_procgen.evaluation.trajectories import RecordingActor
from train_procgen.settings.environment import EnvConfig
from train_procgen.settings.evaluation import DEFAULT_NAME, EvaluateConfig
from train_procgen.settings.identity import as_seeds, identity
from train_procgen.storage.evaluations import (
    provenance,
    read_evaluations,
    require_same_protocol,
    store_evaluations,
)
from train_procgen.storage.outputs import require_empty, write_csv, write_json

Entry = dict[str, Any]
Played = tuple[Target, list[list[Episode]]]  # the episodes of each of its ranges of levels
Scored = tuple[Target, list[Entry]]  # and the result of each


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
    only = tuple(dict.fromkeys(config.levels or ()))
    for name in ("name", "replace"):
        if evaluator.given.get(name) and not config.store:
            raise UsageError(f"--{name} is for stored scores, so it needs --store")
    targets = evaluator.open(sources, {"json": config.json, "csv": config.csv}, only=only)
    if config.episodes < (games := max(len(target.env.games) for target in targets)):
        raise UsageError(f"--episodes {config.episodes} is fewer than the {games} games to play")
    if config.store:
        world.from_root(lambda: _require_room(targets, evaluator, config))
    pairs, results, refusals = list[Played](), list[list[Entry]](), list[UsageError]()
    for number, (target, policy) in enumerate(evaluator.each(targets)):
        how, sets = (policy, evaluator.config, evaluator.addons(target)), []
        for levels in target.level_sets:
            actor = Actor(*how)
            if folder or keep_trajectories:
                path_of = partial(_file_of, folder, number, levels) if folder else None
                actor = RecordingActor(*how, path_of)
            tasks = plan_episodes(levels, config.episodes, evaluator.config.seed)
            sets.append(evaluator.play(f"{target.run}, {levels.name} levels", tasks, actor))
        if world.is_root:
            pairs.append((target, sets))
            results.append(_results(target, sets))
            if config.store and target.record:
                run_folder, method = target.path.parent.parent, evaluator.method()
                where = run_folder, target.record, results[-1], method, config.name
                try:
                    store_evaluations(*where, replace=config.replace)
                except UsageError as error:  # the scores are still shown and written
                    refusals.append(error)
    if not world.is_root:
        return {}
    scored = [(target, entries) for (target, _), entries in zip(pairs, results, strict=True)]
    report = {
        "results": [entry | provenance(t.record) for t, entries in scored for entry in entries],
        "gaps": [_gap(*pair) for pair in pairs],
        "summaries": _summaries(scored, same_update=evaluator.config.checkpoint != "best"),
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
    if refusals:
        raise refusals[0]
    return report | {"episodes": rows}


def _file_of(folder: Path, number: int, levels: LevelSet, task: Task) -> Path:
    return folder / f"{number}-{levels.name}-{task.index:06d}.npz"


def _require_room(targets: Sequence[Target], evaluator: Evaluator, config: EvaluateConfig) -> None:
    """Refuse now, before any episode is played, scores that could not be stored."""
    protocol = evaluator.protocol
    for target in targets:
        own_addons = set(target.settings.get("evaluation_addons") or ())
        options = (target.settings.get("part_options") or {}).items()
        is_own_task = (
            target.plays_its_own_game
            and set(protocol.addons) == own_addons
            and protocol.addon_options.items() <= options
        )
        if config.name == DEFAULT_NAME and not is_own_task:
            raise UsageError(
                f"the flags change the game, levels or wrappers that {target.run} was trained on, "
                "so --store needs a --name for these scores"
            )
        assert target.record is not None
        folder = target.path.parent.parent
        if config.replace:
            read_evaluations(folder, target.record)
        else:
            require_same_protocol(folder, target.record, config.name, protocol)


def _results(target: Target, sets: list[list[Episode]]) -> list[Entry]:
    entries = []
    for levels, episodes in zip(target.level_sets, sets, strict=True):
        entry = target.identify(levels)
        is_test = levels.name == "test" or bool(entry.get("held_out"))
        if is_test:
            mark_repeated_layouts(episodes, levels.env, target.trained_on)
        entry |= _figures(episodes, levels.env, is_test)
        if len(games := dict.fromkeys(episode.game for episode in episodes)) > 1:
            entry["by_game"] = {
                game: _figures([e for e in episodes if e.game == game], levels.env, is_test)
                for game in games
            }
        if levels.only:
            entry["by_level"] = {
                str(level): vars(score([e for e in episodes if e.level == level], levels.env))
                for level in dict.fromkeys(episode.level for episode in episodes)
            }
        entries.append(entry)
    return entries


def _figures(episodes: Sequence[Episode], env: EnvConfig, is_test: bool) -> Entry:
    return vars(score(episodes, env)) | (_of_layouts(episodes, env) if is_test else {})


def _of_layouts(episodes: Sequence[Episode], env: EnvConfig) -> Entry:
    """The overlap, and the score on new layouts if every game has some."""
    if any(episode.repeats_layout is None for episode in episodes):
        return {"overlap": None, "new_layouts": None}
    new = [episode for episode in episodes if not episode.repeats_layout]
    has_all_games = {episode.game for episode in new} == {episode.game for episode in episodes}
    return {
        "overlap": mean_over_games(episodes, lambda episode: episode.repeats_layout),
        "new_layouts": vars(score(new, env)) if has_all_games else None,
    }


def _gap(target: Target, sets: list[list[Episode]]) -> Entry:
    """The mean return on training levels minus that on test levels, or why there is no gap."""
    entry = {"run": target.run, "update": target.update}
    if target.no_gap:
        return entry | {"gap": None, "reason": target.no_gap}
    return entry | dict(zip(("gap", "ci_low", "ci_high"), difference(*sets), strict=True))


def _seed_groups(scored: list[Scored], *, same_update: bool) -> list[list[Scored]]:
    """Seeds of one experiment and game, which were also played at the same point of training."""
    groups: dict[str, list[Scored]] = defaultdict(list)
    for target, entries in scored:
        if target.settings.get("seed") is not None:
            its, config = identity(target.spec), target.spec.config
            chosen_by = [config.eval_interval, config.eval_episodes, config.best_by]
            when = target.update if same_update else [target.spec.updates, *chosen_by]
            groups[json.dumps([its.key, its.game, when, target.no_gap])].append((target, entries))
    return [
        as_seeds(g, lambda pair: (pair[0].run, identity(pair[0].spec))) for g in groups.values()
    ]


def _summaries(scored: list[Scored], *, same_update: bool) -> list[Entry]:
    """Average over runs that differ only in seed. The interval is over the runs' means."""
    summaries = []
    for group in (g for g in _seed_groups(scored, same_update=same_update) if len(g) > 1):
        members, means = [t for t, _ in group], [_means(*pair) for pair in group]
        for name in (name for name in means[0] if all(name in each for each in means)):
            mean, low, high = estimate([each[name] for each in means])
            summaries.append(
                {
                    "runs": [member.run for member in members],
                    "seeds": [member.settings["seed"] for member in members],
                    "update": members[0].update if same_update else None,
                    "levels": name,
                    "mean_return": mean,
                    "ci_low": low,
                    "ci_high": high,
                }
            )
    return summaries


def _means(target: Target, entries: list[Entry]) -> dict[str, float]:
    means = {entry["levels"]: entry["mean_return"] for entry in entries}
    if not target.no_gap:
        means["gap"] = means["train"] - means["test"]
    if new := entries[-1].get("new_layouts"):
        means["new layouts"] = new["mean_return"]
    return means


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
            "repeats_layout": None
            if episode.repeats_layout is None
            else int(episode.repeats_layout),
            **({} if episode.trajectory is None else {"trajectory": episode.trajectory}),
        }
        for levels, episodes in zip(target.level_sets, sets, strict=True)
        for episode in episodes
    ]
