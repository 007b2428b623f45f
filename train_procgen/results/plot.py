"""Draws learning curves: training solid, test dashed, and OpenAI's results as markers."""

import math
import textwrap
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter

from train_procgen.arrays import Array
from train_procgen.results.groups import Group
from train_procgen.results.series import TEST, TRAIN, Series, shared_steps

_LINES = {TRAIN: "-", TEST: "--"}
_MARKERS = "os^D"  # one for each of the paper's experiments
_REDUCED = "mean over {} game(s)"


class Curve(NamedTuple):
    steps: Array
    mean: Array
    runs: Array  # [run, step], for the band
    tails: list[Series]  # the runs that go on beyond the shortest


def over_seeds(seeds: list[Series]) -> Curve:
    steps = shared_steps(seeds)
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
    steps = shared_steps([series for seeds in games for series in seeds])
    tables = [np.array([series.at(steps) for series in seeds]) for seeds in games]
    mean = np.mean([table.mean(axis=0) for table in tables], axis=0)
    even = len({len(table) for table in tables}) == 1
    return Curve(steps, mean, np.mean(tables, axis=0) if even else mean[None], [])


def plot_curves(groups: Sequence[Group], path: Path, file_format: str, *, reduce: bool) -> None:
    games = sorted({game for group in groups for game in group.runs})
    titles = [_REDUCED.format(len(games))] if reduce else games
    columns = len(titles) if len(titles) < 4 else math.ceil(math.sqrt(len(titles)))
    rows = math.ceil(len(titles) / columns)
    size = (max(7.0, 3.9 * columns), max(4.2, 2.9 * rows) + 0.1 * len(groups))
    figure = Figure(figsize=size, layout="constrained")
    styles = _styles(groups)
    alone = all(group.published for group in groups)
    for index, title in enumerate(titles):
        axes = figure.add_subplot(rows, columns, index + 1)
        for group, style in zip(groups, styles, strict=True):
            for split in (TRAIN, TEST):
                seeds = _seeds(group, title, split)
                curve = over_games(group, split) if reduce else seeds and over_seeds(seeds)
                if curve:
                    _draw(axes, curve, split, style, joined=alone)
        axes.set_title(title, parse_math=False)
        axes.set_xlim(left=0)
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        axes.grid(alpha=0.3)
        if index % columns == 0:
            axes.set_ylabel("normalised return" if reduce else "return")
        if index + columns >= len(titles):
            axes.set_xlabel("steps over all learners")
    _legend(figure, groups, styles, wide=columns > 2)
    figure.savefig(path, format=file_format, dpi=120)


def _seeds(group: Group, game: str, split: str) -> list[Series]:
    return [run.series[split] for run in group.runs.get(game, []) if split in run.series]


def _styles(groups: Sequence[Group]) -> list[dict[str, Any]]:
    count = sum(not group.published for group in groups)
    palette = colormaps["tab10"] if count <= 10 else colormaps["turbo"].resampled(count)
    colours, markers = map(palette, range(count)), iter(_MARKERS)
    return [
        {"color": "0.15", "marker": next(markers), "markersize": 4.5}
        if group.published
        else {"color": next(colours)}
        for group in groups
    ]


def _draw(axes: Axes, curve: Curve, split: str, style: dict[str, Any], *, joined: bool) -> None:
    steps, mean, runs, tails = curve
    low, high = runs.min(axis=0), runs.max(axis=0)
    if "marker" in style:
        reach = np.abs([mean - low, high - mean])
        line = _LINES[split] if joined else "none"
        face = "white" if split == TEST else style["color"]
        axes.errorbar(steps, mean, reach, ls=line, lw=1, capsize=2.5, mfc=face, zorder=3, **style)
        return
    axes.plot(steps, mean, _LINES[split], marker="." if len(steps) == 1 else None, **style)
    if len(runs) > 1:
        axes.fill_between(steps, low, high, alpha=0.2, linewidth=0, **style)
    for tail in tails:
        axes.plot(tail.steps, tail.returns, _LINES[split], linewidth=0.7, **style)


def _legend(
    figure: Figure, groups: Sequence[Group], styles: list[dict[str, Any]], *, wide: bool
) -> None:
    handles, labels = [], []
    for group, style in zip(groups, styles, strict=True):
        for split in (TRAIN, TEST):
            if any(_seeds(group, game, split) for game in group.runs):
                line: Any = "none" if group.published else _LINES[split]
                face = "white" if split == TEST else style["color"]
                handles.append(Line2D([], [], linestyle=line, markerfacecolor=face, **style))
                labels.append(textwrap.fill(f"{group.label}: {split}", 40))
    columns = min(len(groups), 4 if wide else 2) if len(groups) > 1 else 2
    legend = figure.legend(
        handles, labels, loc="outside lower center", ncols=columns, frameon=False
    )
    for text in legend.get_texts():
        text.set_parse_math(False)
