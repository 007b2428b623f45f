"""Draws runs' learning curves, with OpenAI's if asked, and tabulates and compares their scores."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from train_procgen.analysis import estimators
from train_procgen.analysis.caveats import caveats
from train_procgen.analysis.foreign import LEVELS_ARE_A_GUESS, some_of
from train_procgen.analysis.groups import Group, group_runs
from train_procgen.analysis.options import GraphConfig, OutputConfig, ReadingConfig
from train_procgen.analysis.published import paper_experiment, paper_levels, published_runs
from train_procgen.analysis.scores import SPLITS, Scores, comparisons
from train_procgen.analysis.series import EVALUATIONS, TEST, TRAIN, Run
from train_procgen.analysis.sources import RunFinder
from train_procgen.analysis.table import make_table
from train_procgen.cli.results import show_paper_table
from train_procgen.cli.screen import say
from train_procgen.errors import UsageError
from train_procgen.settings.kinds import nearest
from train_procgen.settings.presets import PRESETS
from train_procgen.storage.files import replacing, write_whole
from train_procgen.storage.outputs import check_outputs, write_csv, write_json
from train_procgen.storage.study import read_methods


def graph(given: Mapping[str, Any]) -> None:
    config, reading = GraphConfig.pick(given), ReadingConfig.pick(given)
    files = OutputConfig.pick(given)
    check_outputs(files.as_dict(), {})  # at once, and again when the logs are known
    if config.column and config.normalize_and_reduce:
        raise UsageError("--normalize_and_reduce is for returns, and not for --column")
    finder, paths = RunFinder(reading, say, config.column), given["paths"]
    runs = _until(finder.find(paths) or _openai_alone(reading, config), config.max_steps)
    inputs = [*finder.files, *(Path(path) for path in paths)]
    check_outputs(files.as_dict(), dict.fromkeys(inputs, "a log"))
    if config.published and paths:
        runs += _openai_beside(runs)
    methods = [method for path in paths for method in read_methods(Path(path))]
    groups = group_runs(runs, reading.group or (), say)
    if not reading.group:
        groups.sort(key=lambda g: methods.index(g.method) if g.method in methods else len(methods))
    scored, drawn = _choose_sources(groups, config)
    _show(scored, drawn, config.baseline or _first_method(scored, methods), config, files)


def _first_method(groups: list[Group], methods: list[str]) -> str | None:
    """The label of a sweep's first method, which is the baseline unless the user names one."""
    labels = [group.label for group in groups if group.method in methods[:1]]
    if len(labels) > 1:
        say(
            f"warning: nothing is compared with {methods[0]}, as its runs differ. Give --baseline "
            f"one of: {'; '.join(labels)}"
        )
    return labels[0] if len(labels) == 1 else None


def _choose_sources(groups: list[Group], config: GraphConfig) -> tuple[list[Group], list[Group]]:
    """The groups with the series to score, and with those to draw."""
    ours = [group for group in groups if not group.published]
    why = estimators.why_no_evaluations(ours, at_the_end=config.source == "auto")
    if why and config.source == "evaluations":
        raise UsageError(f"--source evaluations needs evaluate --store for every run, and {why}")
    is_evaluated = bool(ours) and not why and config.source != "logs"
    report = (lambda _: None) if is_evaluated else say
    scored = drawn = [estimators.from_logs(group, report) for group in groups]
    if is_evaluated:
        pairs = zip(groups, drawn, strict=True)
        scored = [logged if g.published else estimators.from_evaluations(g) for g, logged in pairs]
        runs = [run for group in scored if not group.published for run in group.all_runs]
        are_curves = all(r.has_evaluated_curve and len(r.series[TRAIN].steps) > 1 for r in runs)
        if config.source == "evaluations" or are_curves or not any(g.runs for g in drawn):
            drawn = scored
    elif why and config.source == "auto":  # noqa: SIM102
        if any((EVALUATIONS, TRAIN) in run.measured for g in ours for run in g.all_runs):
            say(f"warning: the stored evaluations are not used, as {why}")
    if config.column:
        drawn = estimators.from_column(groups, config.column, say)
    return [group for group in scored if group.runs], [group for group in drawn if group.runs]


def _show(
    scored: list[Group],
    drawn: list[Group],
    baseline: str | None,
    config: GraphConfig,
    files: OutputConfig,
) -> None:
    # matplotlib is slow to load, so bad input is refused before it.
    from train_procgen.analysis.comparison_plot import plot_comparison
    from train_procgen.analysis.plot import plot_curves

    everyone = [Scores(group) for group in scored]
    splits = [s for s in SPLITS if config.split in (None, s) and any(e.has(s) for e in everyone)]
    if not splits:
        raise UsageError(
            f"no run has a {config.split or 'final'} score. On a limited number of levels, "
            "test workers, --eval_interval and evaluate --store give test scores"
        )
    main = TEST if TEST in splits else splits[0]
    for group in scored if config.normalize_and_reduce or files.comparison else ():
        for game in group.runs:
            group.normalise(game, 0)
    if files.comparison and not any(scores.normalised(main) for scores in everyone):
        raise UsageError(f"--comparison needs a method with a {main} score in each of its games")
    compared = comparisons(everyone, _named(baseline, everyone)) if baseline else []
    tables = {split: make_table(everyone, compared, split) for split in splits}
    rows = [row for scores in everyone for row in scores.rows()]
    more = {
        "aggregates": [row for scores in everyone for row in scores.rows_of_aggregates()],
        "comparisons": [row for comparison in compared for row in comparison.rows()],
    }

    smooth = [group.changed(lambda run: run.smoothed(config.smoothing)) for group in drawn]
    curves = [config.split] if config.split in (TRAIN, TEST) else [TRAIN, TEST]
    if not any(split in run.series for g in drawn for run in g.all_runs for split in curves):
        say(f"warning: the logs have no {curves[0]} curve, so their other curves are drawn")
        curves = [TRAIN, TEST]
    writers: dict[str, Callable[[Path], None]] = {
        "csv": lambda path: write_csv(path, rows),
        "json": lambda path: write_json(path, {"rows": rows, **more}),
        "seeds_csv": lambda path: write_csv(path, [r for s in everyone for r in s.rows_of_runs()]),
        "latex": lambda path: write_whole(path, tables[main].latex().encode()),
        "markdown": lambda path: write_whole(path, tables[main].markdown().encode()),
        "output": lambda path: _save(plot_curves(smooth, curves, config), path),
        "comparison": lambda path: _save(plot_comparison(everyone, compared, main), path),
    }
    written = [path for flag in writers if (path := getattr(files, flag))]
    for flag, write in writers.items():
        if path := getattr(files, flag):
            write(Path(path))
    for table in tables.values():
        show_paper_table(table.about, table.header, table.blocks)
    for warning in caveats(everyone):
        say(warning)
    sources = " and from ".join(dict.fromkeys(group.source for group in drawn))
    say(f"The curves are from {sources}.\nwrote {', '.join(written)}")


def _save(figure: Any, path: Path) -> None:
    from matplotlib import rc_context

    with replacing(path) as scratch, rc_context({"pdf.fonttype": 42}):  # journals refuse Type 3
        figure.savefig(scratch, format=path.suffix[1:].lower() or path.name[1:], dpi=120)


def _named(label: str, everyone: Sequence[Scores]) -> Scores:
    by_label = {scores.label: scores for scores in everyone}
    if label not in by_label:
        hint = nearest(label, by_label)
        raise UsageError(f"--baseline {label} is not one of: {'; '.join(by_label)}{hint}")
    return by_label[label]


def _until(runs: Sequence[Run], steps: int | None) -> list[Run]:
    kept = [cut for run in runs if (cut := run.until(steps))] if steps else list(runs)
    if not kept:
        raise UsageError(f"--max_steps {steps} is before the first score of every run")
    return kept


def _openai_alone(reading: ReadingConfig, config: GraphConfig) -> list[Run]:
    """OpenAI's runs, cut at --max_steps or at the paper's budget. Their easy runs are longer."""
    mode, levels = reading.distribution_mode or "easy", reading.num_levels
    levels = paper_levels(mode, reading.restrict_training_set) if levels is None else levels
    experiment = paper_experiment({"distribution_mode": mode, "num_levels": levels})
    if experiment is None:
        raise UsageError(
            f"OpenAI published nothing in --distribution_mode {mode} on these levels: use easy "
            "with 0 or 200, or hard with 0 or 500"
        )
    games = (reading.env_name or "").split(",")
    runs = [run for run in published_runs(experiment) if not reading.env_name or run.game in games]
    return _until(runs, config.max_steps or PRESETS[experiment].global_timesteps)


def _openai_beside(runs: Sequence[Run]) -> list[Run]:
    """OpenAI's runs of the same experiments and games, cut where the longest of `runs` ends."""
    ends: dict[str, dict[str, int]] = {}
    warnings: dict[str, list[str]] = {}
    for run in runs:
        if experiment := paper_experiment(run.setup):
            by_game = ends.setdefault(experiment, {})
            by_game[run.game] = max(run.end, by_game.get(run.game, 0))
            warning = f"the levels are a guess, that of {experiment}: give --num_levels"
            if LEVELS_ARE_A_GUESS not in run.experiment.doubts:
                continue
        elif run.setup.get("distribution_mode") is None:
            warning = "OpenAI's results cannot be found without --distribution_mode"
        else:
            warning = "OpenAI published no experiment with that mode and those levels"
        warnings.setdefault(warning, []).append(run.name)
    for warning, names in warnings.items():
        say(f"warning: for {some_of(names)}, {warning}")
    return [
        run.until(max(by_game[run.game], run.start)) or run
        for experiment, by_game in ends.items()
        for run in published_runs(experiment)
        if run.game in by_game
    ]
