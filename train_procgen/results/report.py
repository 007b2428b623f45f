"""Draws runs' learning curves, with OpenAI's if asked, and tabulates their final scores."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from train_procgen.config.presets import PRESETS
from train_procgen.errors import UsageError
from train_procgen.results.groups import Group, group_runs
from train_procgen.results.options import ForeignConfig, GraphConfig
from train_procgen.results.published import experiment_of, paper_levels, published_runs
from train_procgen.results.series import Run
from train_procgen.results.sources import find_runs, find_tables
from train_procgen.runs.exports import check_outputs, write_csv, write_json
from train_procgen.runs.files import replacing
from train_procgen.terminal.results import show_final_scores
from train_procgen.terminal.screen import say


def graph(given: Mapping[str, Any]) -> None:
    config, foreign = GraphConfig.pick(given), ForeignConfig.pick(given)
    outputs = {"output": config.output, "csv": config.csv, "json": config.json}
    check_outputs(outputs, {})  # at once, and again when the logs are known
    runs, logs = find_runs(find_tables(given["paths"], say), foreign, say)
    check_outputs(outputs, dict.fromkeys(logs, "a log"))
    if given["paths"] and not runs:
        raise UsageError(f"there is no log to draw in {', '.join(given['paths'])}")
    runs = _until(runs or _openai_alone(foreign, config), config.max_steps)
    if config.published and given["paths"]:
        runs += _openai_beside(runs)
    groups = group_runs(runs)
    if config.normalize_and_reduce:
        _check_reducible(groups)
    _explain(groups)

    from train_procgen.results.plot import plot_curves  # matplotlib and SciPy are slow to load
    from train_procgen.results.table import final_scores

    rows = [row for group in groups for row in final_scores(group)]
    smooth = [_smoothed(group, config.smoothing) for group in groups]
    with replacing(Path(config.output)) as scratch:
        file_format = config.output.rpartition(".")[2].lower()
        plot_curves(smooth, scratch, file_format, reduce=config.normalize_and_reduce)
    if config.csv:
        write_csv(Path(config.csv), rows)
    if config.json:
        write_json(Path(config.json), {"rows": rows})
    show_final_scores(rows)
    say(f"wrote {config.output}")


def _until(runs: Sequence[Run], steps: int | None) -> list[Run]:
    kept = [cut for run in runs if (cut := run.until(steps or float("inf")))]
    if not kept:
        raise UsageError(f"--max_steps {steps} is before the first score of every run")
    return kept


def _openai_alone(foreign: ForeignConfig, config: GraphConfig) -> list[Run]:
    """OpenAI's runs, cut at --max_steps or at the paper's budget. Their easy runs are longer."""
    mode = foreign.distribution_mode or "easy"
    levels = paper_levels(mode, foreign.restrict_training_set)
    experiment = experiment_of({"distribution_mode": mode, "num_levels": levels})
    if experiment is None:
        raise UsageError(
            f"OpenAI published nothing in --distribution_mode {mode}: use easy or hard"
        )
    runs = [run for run in published_runs(experiment) if _is_among(run.game, foreign.env_name)]
    return _until(runs, config.max_steps or PRESETS[experiment].global_timesteps)


def _is_among(game: str, names: str | None) -> bool:
    return names is None or game in names.split(",")


def _openai_beside(runs: Sequence[Run]) -> list[Run]:
    """OpenAI's runs of the same experiments and games, cut where the longest of `runs` ends."""
    ends: dict[str, dict[str, int]] = {}
    for run in runs:
        if experiment := experiment_of(run.setup):
            by_game = ends.setdefault(experiment, {})
            by_game[run.game] = max(run.end, by_game.get(run.game, 0))
        elif run.setup.get("distribution_mode") is None:
            say(f"warning: to find OpenAI's results for {run.name}, give --distribution_mode")
        else:
            say(f"warning: OpenAI published no experiment with the mode and levels of {run.name}")
    return [
        run.until(max(by_game[run.game], run.start)) or run
        for experiment, by_game in ends.items()
        for run in published_runs(experiment)
        if run.game in by_game
    ]


def _check_reducible(groups: Sequence[Group]) -> None:
    for group in groups:
        for game in group.runs:
            group.normalise(game, 0)
    if len({tuple(group.runs) for group in groups}) > 1:
        played = "; ".join(f"{group.label} has {', '.join(group.runs)}" for group in groups)
        say(f"warning: the curves average different games: {played}")


def _explain(groups: Sequence[Group]) -> None:
    for runs in (runs for group in groups for runs in group.runs.values()):
        if len(runs) > 1 and "logs" in runs[0].setup and not experiment_of(runs[0].setup):
            say(f"taken for seeds of one experiment: {', '.join(run.name for run in runs)}")
        shortest = min(runs, key=lambda run: run.end)
        if any(run.end > shortest.end for run in runs):
            say(
                f"warning: {shortest.name} ends at {shortest.end:,} steps, before the other runs "
                "of its group: their mean and their row of the table end there too"
            )


def _smoothed(group: Group, window: int) -> Group:
    runs = {game: [run.smoothed(window) for run in its] for game, its in group.runs.items()}
    return replace(group, runs=runs)
