"""Draws learning curves: training solid, test dashed, and OpenAI's results as markers."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter, MaxNLocator

from train_procgen.analysis.groups import Group
from train_procgen.analysis.options import GraphConfig
from train_procgen.analysis.series import TEST, TRAIN, Series, shared_steps
from train_procgen.arrays import Array
from train_procgen.cli.screen import wrap

_LINES = {TRAIN: "-", TEST: "--"}
_MARKERS = "os^D"  # one for each of the paper's experiments
_MOST_POINTS = 250  # of a curve. More would not show, and would make a PDF slow
_INCHES_PER_LETTER, _INCHES_PER_LINE = 0.085, 0.21  # of the legend


class Curve(NamedTuple):
    steps: Array
    mean: Array
    runs: Array  # [run, step], for the band
    tails: list[Series]  # the runs that go on beyond the shortest


def over_seeds(seeds: list[Series]) -> Curve:
    steps = _thinned(shared_steps(seeds))
    runs = np.array([series.at(steps) for series in seeds])
    end = min(series.steps[-1] for series in seeds)
    tails = [series.where(series.steps >= end) for series in seeds]
    return Curve(steps, runs.mean(axis=0), runs, [t for t in tails if t and len(t.steps) > 1])


def over_games(group: Group, split: str) -> Curve | None:
    """The mean normalised return until the shortest run ends. Run k is each game's k-th."""
    games = [
        [replace(s, returns=group.normalise(game, s.returns)) for s in _seeds(group, game, split)]
        for game in group.runs
    ]
    if not all(games):
        return None
    steps = _thinned(shared_steps([series for seeds in games for series in seeds]))
    tables = [np.array([series.at(steps) for series in seeds]) for seeds in games]
    mean = np.mean([table.mean(axis=0) for table in tables], axis=0)
    even = len({len(table) for table in tables}) == 1
    return Curve(steps, mean, np.mean(tables, axis=0) if even else mean[None], [])


def plot_curves(groups: Sequence[Group], splits: Sequence[str], config: GraphConfig) -> Figure:
    reduce, games = config.normalize_and_reduce, sorted({g for group in groups for g in group.runs})
    titles = [f"mean over {len(games)} game(s)"] if reduce else games
    columns = len(titles) if len(titles) < 4 else math.ceil(math.sqrt(len(titles)))
    rows, styles = math.ceil(len(titles) / columns), styles_of(groups)
    splits = [s for s in splits if any(s in run.series for g in groups for run in g.all_runs)]
    width, height = max(7.0, 2.6 * columns, 3.6 * min(columns, 3)), max(3.6, 2.1 * rows + 0.4)
    if len(groups) > 6:  # room for the curves, and for two columns of long names
        width, height = max(width, 9.6), max(height, 4.6)
    figure = Figure(figsize=(width, height), layout="constrained")
    alone = all(group.published for group in groups)
    for index, title in enumerate(titles):
        axes = figure.add_subplot(rows, columns, index + 1)
        for group, style in zip(groups, styles, strict=True):
            for split in splits:
                seeds = _seeds(group, title, split)
                curve = over_games(group, split) if reduce else seeds and over_seeds(seeds)
                if curve:
                    look = split if len(splits) > 1 else TRAIN  # a split that is alone is solid
                    _draw(axes, curve, look, style, joined=alone, crowd=len(groups) * len(splits))
        axes.set_title(
            title, y=1, parse_math=False
        )  # with a given place, the layout is far quicker
        axes.set_xlim(left=0)
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        axes.xaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 2.5, 5, 10]))
        axes.yaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10]))
        axes.grid(alpha=0.3)
        axes.spines[["top", "right"]].set_visible(False)
        if index % columns == 0:
            measure = config.column or ("normalised return" if reduce else "return")
            split = f"{splits[0]} " if len(splits) == 1 and not config.column else ""
            axes.set_ylabel(split + measure, parse_math=False)
        if index + columns >= len(titles):
            axes.set_xlabel("steps over all learners")
    entries = [
        (group.label, Line2D([], [], ls="none" if group.published else "-", lw=2.5, **style))
        for group, style in zip(groups, styles, strict=True)
    ]
    marker = next((style["marker"] for style in styles if "marker" in style), None)
    for split in splits if len(splits) > 1 else ():
        face = "white" if split == TEST else "0.4"
        entries.append((split, Line2D([], [], ls=_LINES[split], c="0.4", marker=marker, mfc=face)))
    add_legend(figure, entries)
    return figure


def _thinned(steps: Array) -> Array:
    every = -(-len(steps) // _MOST_POINTS) or 1
    return steps[(len(steps) - 1) % every :: every]  # the last one stays


def _seeds(group: Group, game: str, split: str) -> list[Series]:
    return [run.series[split] for run in group.runs.get(game, []) if split in run.series]


def styles_of(groups: Sequence[Group]) -> list[dict[str, Any]]:
    count = sum(not group.published for group in groups)
    palette = [*map(colormaps["tab10"], range(10)), "black", "gold", "navy", "lime", "magenta"]
    if count > len(palette):
        palette = list(map(colormaps["turbo"].resampled(count), range(count)))
    colours, markers = iter(palette), iter(_MARKERS)
    return [
        {"color": "0.15", "marker": next(markers), "markersize": 4.5}
        if group.published
        else {"color": next(colours)}
        for group in groups
    ]


def _draw(
    axes: Axes, curve: Curve, split: str, style: dict[str, Any], *, joined: bool, crowd: int
) -> None:
    """The more curves there are in the `crowd`, the fainter are their bands."""
    steps, mean, runs, tails = curve
    low, high = runs.min(axis=0), runs.max(axis=0)
    if "marker" in style:
        reach = np.abs([mean - low, high - mean])
        line = _LINES[split] if joined else "none"
        face = "white" if split == TEST else style["color"]
        axes.errorbar(steps, mean, reach, ls=line, lw=1, capsize=2.5, mfc=face, zorder=3, **style)
        return
    marker = "." if len(steps) == 1 else None
    axes.plot(steps, mean, _LINES[split], marker=marker, lw=1.5 if crowd <= 6 else 1.1, **style)
    if len(runs) > 1:
        axes.fill_between(steps, low, high, alpha=min(0.2, 1 / crowd), linewidth=0, **style)
    for tail in tails:
        axes.plot(tail.steps, tail.returns, _LINES[split], linewidth=0.7, **style)


def add_legend(figure: Figure, entries: Sequence[tuple[str, Line2D]]) -> None:
    """Put a legend beneath the panels, in as many columns as fit, and grow the figure for it."""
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
