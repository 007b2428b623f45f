"""Draw learning curves, a panel per game, and tabulate and compare the final scores."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import pandas
from pandas import DataFrame

from train_procgen.analysis.captions import name_sources
from train_procgen.analysis.caveats import warn_of_caveats
from train_procgen.analysis.frame import listed
from train_procgen.analysis.options import GraphConfig, OutputConfig, ReadingConfig
from train_procgen.analysis.ranges import read_ranges, require_ranges, with_ranges
from train_procgen.analysis.reading import read_study
from train_procgen.analysis.reported import files_among, with_reported
from train_procgen.analysis.scores import (
    Results,
    final_scores,
    first_method,
    results_of,
)
from train_procgen.analysis.sources import choose_sources, points_for_missing_curves
from train_procgen.analysis.splits import choose_splits
from train_procgen.analysis.tables import Table, make_table, rows_by_game, rows_by_run, wrap
from train_procgen.cli.command import run_command
from train_procgen.cli.flags import Flags
from train_procgen.cli.screen import say, show_table
from train_procgen.errors import UsageError
from train_procgen.runtime.launcher import terminal_width
from train_procgen.storage.files import write_whole
from train_procgen.storage.outputs import check_outputs, write_csv, write_json

_METHOD_WIDTH = 18  # of a line of a method's name on the screen


def draw_and_tabulate(given: Mapping[str, Any]) -> None:
    config, files, paths = GraphConfig.pick(given), OutputConfig.pick(given), given["paths"]
    check_outputs(files.as_dict(), {})  # at once, and again when the logs are known
    ranges = read_ranges(Path(config.ranges)) if config.ranges else {}
    for_paper = bool(files.latex or files.markdown or files.comparison)
    rows, logs, baselines = read_study(
        paths, ReadingConfig.pick(given), config, for_paper=for_paper
    )
    inputs = dict.fromkeys([*logs, *map(Path, paths)], "a log")
    inputs |= dict.fromkeys(files_among(config.reported or ()), "a file of --reported")
    inputs |= {Path(config.ranges): "the file of --ranges"} if config.ranges else {}
    check_outputs(files.as_dict(), inputs)

    chosen = choose_sources(rows, config, for_paper=for_paper)
    scored, drawn = (with_ranges(each, ranges) for each in chosen)
    scores = final_scores(scored)
    if config.normalize_and_reduce or files.comparison:
        require_ranges(scores)
    if config.reported:
        scores = with_reported(scores, config.reported, ranges)
    splits = choose_splits(scores, config, for_paper=for_paper)
    results = results_of(scores, config.baseline or first_method(scores, baselines))
    if files.comparison and results.of(splits[0]).aggregates.empty:
        raise UsageError(
            f"--comparison needs a method that has a normalized {splits[0]} score in each game"
        )

    tables = [make_table(results, split) for split in splits]
    points = points_for_missing_curves(scored, drawn, config)
    plotted = pandas.concat([drawn, points])
    written = _write_files(results, splits[0], tables[0], plotted, config, files)
    for table in tables:
        show_paper_table(table)
    warn_of_caveats(scored, scores)
    say(f"The curves are from {name_sources(drawn)}.")
    if len(points):
        groups = listed(points.group.unique())
        say(f"For {groups}, the figure's test returns are from {name_sources(points)}.")
    say(f"wrote {', '.join(written)}")


def _write_files(
    results: Results,
    split: str,
    table: Table,
    drawn: DataFrame,
    config: GraphConfig,
    files: OutputConfig,
) -> list[str]:
    """Write the files that the flags ask for, and return their paths."""
    # matplotlib is slow to load, so bad input is refused before it.
    from train_procgen.analysis.plots import plot_comparison, plot_curves, save_figure

    curves = plot_curves(drawn, config)  # first, so that a refusal leaves no file
    rows = rows_by_game(results) if files.csv or files.json else []
    everything = {
        "caption": table.caption,
        "rows": rows,
        "aggregates": results.aggregates.to_dict("records"),
        "comparisons": results.comparisons.to_dict("records"),
    }
    writers: list[tuple[str | None, Callable[[Path], None]]] = [
        (files.csv, lambda path: write_csv(path, rows)),
        (files.json, lambda path: write_json(path, everything)),
        (files.seeds_csv, lambda path: write_csv(path, rows_by_run(results.scores))),
        (files.latex, lambda path: write_whole(path, table.latex().encode())),
        (files.markdown, lambda path: write_whole(path, table.markdown().encode())),
        (files.output, lambda path: save_figure(curves, path)),
        (files.comparison, lambda path: save_figure(plot_comparison(results, split), path)),
    ]
    for path, write in writers:
        if path:
            write(Path(path))
    return [path for path, _ in writers if path]


def show_paper_table(table: Table) -> None:
    """Print a table. Methods that do not fit side by side go into a further one."""
    say(table.caption)
    gap = [[""] * len(table.header)]
    rows = [row for block in table.blocks for row in gap + block][1:]
    header = [wrap(label, _METHOD_WIDTH) for label in table.header]
    names, *columns = zip(header, *rows, strict=True)
    room, parts = min(terminal_width() or 160, 160), [[names]]
    for column in columns:
        if len(parts[-1]) > 1 and sum(map(_width, [*parts[-1], column])) > room:
            parts.append([names])
        parts[-1].append(column)
    for part in parts:
        labels, *cells = zip(*part, strict=True)
        show_table(labels, cells, text_columns=1)
        say("")


def _width(column: Sequence[str]) -> int:
    return 2 + max(len(line) for cell in column for line in cell.split("\n"))


def main(argv: Sequence[str] | None = None) -> None:
    flags = Flags("graph", f"{__doc__} With no PATH, show OpenAI's results.")
    flags.add_paths("[PATH ...]", "a run folder, a folder of runs, a log file or evaluate's JSON")
    for group in (GraphConfig, OutputConfig, ReadingConfig):
        flags.add_group(group)
    run_command(flags, lambda given, world: world.from_root(lambda: draw_and_tabulate(given)), argv)


if __name__ == "__main__":
    main()
