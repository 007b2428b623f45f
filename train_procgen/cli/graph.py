"""The graph command: it reads and scores the runs, writes the files and prints the tables."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from pandas import DataFrame

from train_procgen.analysis.caveats import warn_of_caveats
from train_procgen.analysis.frame import SPLITS, TEST, name_sources
from train_procgen.analysis.options import GraphConfig, OutputConfig, ReadingConfig
from train_procgen.analysis.reading import read_study
from train_procgen.analysis.scores import (
    Results,
    final_scores,
    first_method,
    require_ranges,
    results_of,
)
from train_procgen.analysis.sources import choose_sources
from train_procgen.analysis.tables import Table, make_table, rows_by_game, rows_by_run, wrap
from train_procgen.cli.screen import say, show_table
from train_procgen.errors import UsageError
from train_procgen.runtime.launcher import terminal_width
from train_procgen.storage.files import write_whole
from train_procgen.storage.outputs import check_outputs, write_csv, write_json

_METHOD_WIDTH = 18  # of a column on the screen


def graph(given: Mapping[str, Any]) -> None:
    config, files, paths = GraphConfig.pick(given), OutputConfig.pick(given), given["paths"]
    check_outputs(files.as_dict(), {})  # at once, and again when the logs are known
    if config.column and config.normalize_and_reduce:
        raise UsageError("--normalize_and_reduce draws returns, so it cannot be used with --column")
    rows, logs, methods = read_study(paths, ReadingConfig.pick(given), config)
    check_outputs(files.as_dict(), dict.fromkeys([*logs, *map(Path, paths)], "a log"))

    scored, drawn = choose_sources(rows, config)
    scores = final_scores(scored)
    splits = _splits_to_show(scores, config.split)
    split_of_files = TEST if TEST in splits else splits[0]
    if config.normalize_and_reduce or files.comparison:
        require_ranges(scores)
    results = results_of(scores, config.baseline or first_method(scores, methods))
    if files.comparison and results.of(split_of_files).aggregates.empty:
        raise UsageError(
            f"--comparison needs a method that has a {split_of_files} score in each of its games"
        )

    written = _write_files(results, split_of_files, drawn, config, files)
    for split in splits:
        show_paper_table(make_table(results, split))
    warn_of_caveats(rows, scored, scores)
    say(f"The curves are from {name_sources(drawn.measured_by.unique())}.")
    say(f"wrote {', '.join(written)}")


def _splits_to_show(scores: DataFrame, wanted: str | None) -> list[str]:
    scored = set(scores.dropna(subset="value").split)
    if splits := [split for split in SPLITS if split in scored and wanted in (None, split)]:
        return splits
    raise UsageError(
        f"no run has a {wanted or 'final'} score. To get test scores, train on a limited number of "
        "levels, and use test workers, --eval_interval or evaluate --store"
    )


def _write_files(
    results: Results, split: str, drawn: DataFrame, config: GraphConfig, files: OutputConfig
) -> list[str]:
    """Write the files that the flags ask for, and return their paths."""
    # matplotlib is slow to load, so bad input is refused before it.
    from train_procgen.analysis.plots import plot_comparison, plot_curves, save_figure

    table, rows = make_table(results, split), rows_by_game(results)
    everything = {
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
        (files.output, lambda path: save_figure(plot_curves(drawn, config), path)),
        (files.comparison, lambda path: save_figure(plot_comparison(results, split), path)),
    ]
    for path, write in writers:
        if path:
            write(Path(path))
    return [path for path, _ in writers if path]


def show_paper_table(table: Table) -> None:
    """Print a table. Methods that do not fit side by side go into a further one."""
    say(table.caption)
    header, gap = table.header, [[""] * len(table.header)]
    rows = [row for block in table.blocks for row in gap + block][1:]
    room = min(terminal_width() or 160, 160) - max(len(row[0]) for row in rows)
    count = max(1, room // (_METHOD_WIDTH + 2))
    for first in range(1, len(header), count):
        labels = [wrap(label, _METHOD_WIDTH) for label in header[first : first + count]]
        cells = [[row[0], *row[first : first + count]] for row in rows]
        show_table([header[0], *labels], cells, text_columns=1)
        say("")
