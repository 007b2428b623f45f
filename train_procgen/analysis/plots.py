"""Draws the learning curves, and the figure that compares the methods.

Training curves are solid, test curves are dashed, and OpenAI's results are markers. The returns
that level replay biases are dotted.
"""

import math
from collections.abc import Sequence
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from matplotlib import colormaps, rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter, MaxNLocator
from pandas import DataFrame, Series

from train_procgen.analysis.frame import GAP, OTHER, REPLAYED, TEST, TRAIN, UNSEEN, by
from train_procgen.analysis.options import GraphConfig
from train_procgen.analysis.ranges import normalize, require_ranges
from train_procgen.analysis.scores import Results, by_game
from train_procgen.analysis.statistics import performance_profile
from train_procgen.analysis.tables import wrap
from train_procgen.arrays import Array
from train_procgen.errors import UsageError
from train_procgen.settings.kinds import spell
from train_procgen.storage.files import replacing

Style = dict[str, Any]
_LINES = {TRAIN: "-", TEST: "--", UNSEEN: "--", OTHER: "-.", REPLAYED: ":"}
_LEVELS = {UNSEEN: "unseen levels", OTHER: "other levels", REPLAYED: "replayed levels (biased)"}
_MARKERS = "os^D"  # one for each of the paper's experiments
_MOST_POINTS = 250  # of a curve. More would not show, and would make a PDF slow
_INCHES_PER_LETTER, _INCHES_PER_LINE = 0.085, 0.21  # of the legend
_ROW_LETTERS = 36  # in a line of a method's name in the comparison


class Band(NamedTuple):
    """The mean of several runs' curves, as far as all of them go."""

    steps: Array
    mean: Array
    runs: Array  # [run, step]
    tails: list[Series]  # the rest of the runs that go on beyond the shortest


def save_figure(figure: Figure, path: Path) -> None:
    with replacing(path) as scratch, rc_context({"pdf.fonttype": 42}):  # journals refuse Type 3
        figure.savefig(scratch, format=path.suffix[1:].lower() or path.name[1:], dpi=120)


def smoothed(curve: DataFrame, window: int) -> Series:
    """One run's values by steps, each as the mean of the `window` updates that end at it."""
    updates, values = curve.updates.to_numpy(), curve.value.to_numpy()
    if not curve.averaged.any():
        firsts = np.searchsorted(updates, updates - window, side="right")
        sums = np.concatenate([[0], values.cumsum()])
        values = (sums[1:] - sums[firsts]) / (np.arange(1, len(firsts) + 1) - firsts)
    return Series(values, curve.steps.to_numpy())


def over_seeds(seeds: list[Series]) -> Band:
    steps = _shared_steps(seeds)
    runs, end = _interpolated(seeds, steps), min(curve.index[-1] for curve in seeds)
    tails = [curve[curve.index >= end] for curve in seeds]
    return Band(steps, runs.mean(axis=0), runs, [tail for tail in tails if len(tail) > 1])


def over_games(games: list[list[Series]]) -> Band:
    """The mean over games. If all have equally many seeds, run k is the mean of their k-th."""
    steps = _shared_steps([curve for seeds in games for curve in seeds])
    tables = [_interpolated(seeds, steps) for seeds in games]
    mean = np.mean([table.mean(axis=0) for table in tables], axis=0)
    is_even = len({len(table) for table in tables}) == 1
    return Band(steps, mean, np.mean(tables, axis=0) if is_even else mean[None], [])


def _shared_steps(curves: list[Series]) -> Array:
    """The logged steps in the range that all curves cover, thinned out but for the last."""
    steps = np.unique(np.concatenate([curve.index for curve in curves]))
    start, end = max(curve.index[0] for curve in curves), min(curve.index[-1] for curve in curves)
    shared: Array = steps[(start <= steps) & (steps <= end)]
    every = math.ceil(len(shared) / _MOST_POINTS) or 1
    return shared[(len(shared) - 1) % every :: every]


def _interpolated(curves: list[Series], steps: Array) -> Array:
    return np.array([np.interp(steps, curve.index, curve) for curve in curves])


def _bands(rows: DataFrame, config: GraphConfig) -> dict[str, dict[tuple[str, str], Band]]:
    """What each panel shows: by the panel's title, a band for each group and split."""
    if config.normalize_and_reduce:
        require_ranges(rows)
        rows = rows.assign(value=normalize(rows))
    games, counts = sorted(rows.game.unique()), rows.groupby("group").game.nunique()
    titles = [f"mean over {len(games)} game(s)"] if config.normalize_and_reduce else games
    panels: dict[str, dict[tuple[str, str], Band]] = {title: {} for title in titles}
    for (group, split), its in by(rows, ["group", "split"]).items():
        if its.averaged.all() and not its.duplicated(["game", "run"]).any():
            its["steps"] = its.groupby("game").steps.transform("mean")  # runs may end apart
        seeds: dict[str, list[Series]] = {}
        for (game, _), curve in by(its, ["game", "run"]).items():
            seeds.setdefault(game, []).append(smoothed(curve, config.smoothing))
        if not config.normalize_and_reduce:
            for game, curves in seeds.items():
                panels[game][group, split] = over_seeds(curves)
        elif len(seeds) == counts[group]:
            panels[titles[0]][group, split] = over_games(list(seeds.values()))
    return {
        title: {key: band for key, band in bands.items() if len(band.steps) or band.tails}
        for title, bands in panels.items()
    }


def _measure(split: str) -> str:
    if split in _LEVELS:
        return f"return on {_LEVELS[split]}"
    return "gap" if split == GAP else f"{split} return"


def plot_curves(rows: DataFrame, config: GraphConfig) -> Figure:
    """Draw a panel per game, or one panel of the mean normalized return over games."""
    if config.normalize_and_reduce:
        rows = rows.assign(group=rows.group.map(_with_games(rows)))
    panels = _bands(rows, config)
    if not (drawn := [key for bands in panels.values() for key in bands]):
        raise UsageError("there is no curve to draw, because a group's runs have no step in common")
    groups, present = zip(*drawn, strict=True)
    styles = {group: style for group, style in _styles(rows).items() if group in groups}
    splits = [split for split in _LINES if split in present]
    measure = _measure(splits[0]) if len(splits) == 1 else "return"
    measure = f"normalized {measure}" if config.normalize_and_reduce else measure
    if len(config.evaluation or ()) == 1:
        measure += f" ({spell(config.evaluation)})"
    measure = config.column or measure
    joined, crowd = rows.published.all(), len(styles) * len(splits)

    across = len(panels) if len(panels) < 4 else math.ceil(math.sqrt(len(panels)))
    down = math.ceil(len(panels) / across)
    width, height = max(7.0, 2.6 * across, 3.6 * min(across, 3)), max(3.6, 2.1 * down + 0.4)
    if len(styles) > 6:  # room for the curves, and for two columns of long names
        width, height = max(width, 9.6), max(height, 4.6)
    figure = Figure(figsize=(width, height), layout="constrained")
    for index, (title, bands) in enumerate(panels.items()):
        axes = figure.add_subplot(down, across, index + 1)
        for group, split in product(styles, splits):
            if band := bands.get((group, split)):
                look = split if len(splits) > 1 else TRAIN  # a split that is alone is solid
                _draw(axes, band, look, styles[group], joined=joined, crowd=crowd)
        axes.set_title(title, y=1, parse_math=False)  # a fixed place makes the layout far quicker
        axes.set_xlim(left=0)
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        axes.xaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 2.5, 5, 10]))
        axes.yaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10]))
        axes.grid(alpha=0.3)
        axes.spines[["top", "right"]].set_visible(False)
        if index % across == 0:
            axes.set_ylabel(wrap(measure, 24 if down > 1 else 40), parse_math=False)
        if index + across >= len(panels):
            axes.set_xlabel("steps over all learners")
    has_points = any(len(band.steps) == 1 for bands in panels.values() for band in bands.values())
    _add_legend(figure, styles, splits, "o" if has_points else None)
    return figure


def _with_games(rows: DataFrame) -> dict[str, str]:
    """Each group's name in a figure over all games. It says so if the group has only some."""
    total, counts = rows.game.nunique(), rows.groupby("group").game.nunique()
    return {
        name: f"{name} ({n} of {total} games)" if n < total else name for name, n in counts.items()
    }


def _styles(rows: DataFrame) -> dict[str, Style]:
    """Give each group a colour, or a marker if it is one of OpenAI's."""
    is_published = rows.groupby("group", sort=False).published.first()
    count = (~is_published).sum()
    palette = [*map(colormaps["tab10"], range(10)), "black", "gold", "navy", "lime", "magenta"]
    if count > len(palette):
        palette = list(map(colormaps["turbo"].resampled(count), range(count)))
    colours, markers = iter(palette), iter(_MARKERS)
    return {
        group: {"color": "0.15", "marker": next(markers), "markersize": 4.5}
        if published
        else {"color": next(colours)}
        for group, published in is_published.items()
    }


def _draw(axes: Axes, band: Band, split: str, style: Style, *, joined: bool, crowd: int) -> None:
    """Draw one band. `joined` joins markers by lines, and a larger `crowd` makes it fainter."""
    steps, mean, runs, tails = band
    low, high = runs.min(axis=0), runs.max(axis=0)
    reach, face = np.abs([mean - low, high - mean]), "white" if split == TEST else style["color"]
    if "marker" in style:
        line = _LINES[split] if joined else "none"
        axes.errorbar(steps, mean, reach, ls=line, lw=1, capsize=2.5, mfc=face, zorder=3, **style)
        return
    if len(steps) == 1:
        axes.errorbar(steps, mean, reach, fmt="o", capsize=2.5, mfc=face, clip_on=False, **style)
    else:
        axes.plot(steps, mean, _LINES[split], lw=1.5 if crowd <= 6 else 1.1, **style)
    if len(runs) > 1:
        axes.fill_between(steps, low, high, alpha=min(0.2, 1 / crowd), linewidth=0, **style)
    for tail in tails:
        axes.plot(tail.index, tail, _LINES[split], linewidth=0.7, **style)


def _add_legend(
    figure: Figure, styles: dict[str, Style], splits: Sequence[str], marker: str | None
) -> None:
    """Put a legend beneath the panels, in as many columns as fit, and grow the figure for it."""
    entries = [
        (group, Line2D([], [], ls="none" if "marker" in style else "-", lw=2.5, **style))
        for group, style in styles.items()
    ]
    marker = next((style["marker"] for style in styles.values() if "marker" in style), marker)
    for split in splits if len(splits) > 1 else ():
        face = "white" if split == TEST else "0.4"
        line = Line2D([], [], ls=_LINES[split], c="0.4", marker=marker, mfc=face)
        entries.append((_LEVELS.get(split, split), line))

    width, height = figure.get_size_inches()
    labels = [wrap(label, 44) for label, _ in entries]
    letters = max(len(line) for label in labels for line in label.split("\n"))
    most = max(1, int(width / (0.8 + _INCHES_PER_LETTER * letters)))
    columns = math.ceil(len(labels) / math.ceil(len(labels) / most))
    lines = np.array_split([label.count("\n") + 1 for label in labels], columns)
    figure.set_size_inches(width, height + 0.2 + _INCHES_PER_LINE * max(map(sum, lines)))
    handles = [handle for _, handle in entries]
    # Labels are set afterwards, as matplotlib leaves out any that begins with an underscore.
    legend = figure.legend(
        handles, ["-"] * len(labels), loc="outside lower center", ncols=columns, frameon=False
    )
    for text, label in zip(legend.get_texts(), labels, strict=True):
        text.set(text=label, parse_math=False)


def plot_comparison(results: Results, split: str) -> Figure:
    """Draw the aggregates' intervals, the comparisons and the performance profiles of one split.

    Each method has the colour of its learning curves, so the rows serve as the legend.
    """
    names = _with_games(results.scores)
    scores, aggregates, comparisons = (
        frame.assign(group=frame.group.map(names)) for frame in results.of(split)
    )
    colours = {group: style["color"] for group, style in _styles(scores).items()}
    shown = aggregates.group.unique()
    lines = max(wrap(group, _ROW_LETTERS).count("\n") + 1 for group in shown)
    height = 0.9 + (0.1 + 0.17 * lines) * len(shown)
    heights = [height, max(3.0, height)]
    figure = Figure(figsize=(11, sum(heights)), layout="constrained")
    top, bottom = figure.subfigures(2, height_ratios=heights, squeeze=False).flat

    measures = by(aggregates, "measure")
    for axes, name in zip(top.subplots(1, len(measures), sharey=True), measures, strict=True):
        _draw_intervals(axes, measures[name], colours, list(shown))
        axes.set_title(name)
    label = f"normalized {_measure(split)}"
    top.supxlabel(label, fontsize="medium")

    if measures := by(comparisons[comparisons.group.isin(shown)], "measure"):
        *panels, profiles = bottom.subplots(1, 3, width_ratios=[1, 1, 2])
        for axes, name, even in zip(panels, measures, (0, 0.5), strict=True):
            _draw_intervals(axes, measures[name], colours, list(measures[name].group))
            axes.axvline(even, color="0.3", linewidth=1, linestyle=":")
            axes.set_title(wrap(name, 16))
            axes.set_xlabel(wrap(f"over {comparisons.baseline.iloc[0]}", 30), parse_math=False)
        panels[1].tick_params(labelleft=False)
    else:
        profiles = bottom.subplots()
    _draw_profiles(profiles, scores[scores.group.isin(shown) & scores.summarized.isna()], colours)
    profiles.set_xlabel(label)
    return figure


def _draw_intervals(
    axes: Axes, estimates: DataFrame, colours: dict[str, Any], groups: list[str]
) -> None:
    axes.use_sticky_edges = False  # or a bar's end would be the edge of the panel
    for row in estimates.itertuples():
        place, colour = groups.index(row.group), colours[row.group]
        if row.low is not None:
            axes.barh(place, row.high - row.low, 0.6, row.low, color=colour, alpha=0.7)
            colour = "black"
        axes.vlines(row.value, place - 0.3, place + 0.3, colour, lw=2)
    labels = [wrap(group, _ROW_LETTERS) for group in groups]
    axes.set_yticks(range(len(labels)), labels, parse_math=False)
    axes.set_ylim(len(labels) - 0.5, -0.5)
    axes.xaxis.set_major_locator(MaxNLocator(4))
    axes.tick_params(left=False)
    axes.grid(axis="x", alpha=0.3)
    axes.spines[["top", "right", "left"]].set_visible(False)


def _draw_profiles(axes: Axes, scores: DataFrame, colours: dict[str, Any]) -> None:
    lowest, highest = min(0, scores.normalized.min()), max(1, scores.normalized.max())
    thresholds, groups = np.linspace(lowest - 0.02, highest + 0.02, 101), by(scores, "group")
    for group, its in groups.items():
        games = list(by_game(its, "normalized").values())
        shares, low, high = performance_profile(games, thresholds)
        axes.plot(thresholds, shares, color=colours[group])
        if low is not None:
            alpha = min(0.2, 1 / len(groups))
            axes.fill_between(thresholds, low, high, color=colours[group], alpha=alpha, linewidth=0)
    axes.set(title="performance profiles", ylabel="share of runs that score higher")
    axes.grid(alpha=0.3)
    axes.spines[["top", "right"]].set_visible(False)
