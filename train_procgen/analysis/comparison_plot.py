"""Draws the aggregates' intervals, the performance profiles and the probability of improvement."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from train_procgen.analysis.plot import styles_of
from train_procgen.analysis.scores import COMPARISONS, Comparison, Scores
from train_procgen.analysis.statistics import Estimate, performance_profile
from train_procgen.cli.screen import wrap


def plot_comparison(
    everyone: Sequence[Scores], compared: Sequence[Comparison], split: str
) -> Figure:
    """Each method has the colour of its learning curves, so the rows serve as the legend."""
    styles = styles_of([scores.group for scores in everyone])
    colours = {s.label: style["color"] for s, style in zip(everyone, styles, strict=True)}
    shown = [scores for scores in everyone if scores.aggregates[split]]
    labels = {scores.label: wrap(scores.label, 36) for scores in shown}
    lines = max(label.count("\n") + 1 for label in labels.values())
    heights = [0.9 + (0.1 + 0.17 * lines) * len(shown)] * 2
    heights[1] = max(3.0, heights[1])
    figure = Figure(figsize=(11, sum(heights)), layout="constrained")
    top, bottom = figure.subfigures(2, height_ratios=heights, squeeze=False).flat

    names = list(shown[0].aggregates[split])
    for axes, name in zip(top.subplots(1, len(names), sharey=True), names, strict=True):
        _intervals(axes, {s.label: s.aggregates[split][name] for s in shown}, labels, colours)
        axes.set_title(name)
    measure = "normalised gap" if split == "gap" else f"normalised {split} return"
    top.supxlabel(measure, fontsize="medium")

    own = [each for each in compared if each.split == split and each.label in labels]
    if own:
        *panels, profiles = bottom.subplots(1, 3, width_ratios=[1, 1, 2])
        for axes, name, even in zip(panels, COMPARISONS, (0, 0.5), strict=True):
            found = {each.label: each.estimates[name] for each in own}
            _intervals(axes, found, {label: labels[label] for label in found}, colours)
            axes.axvline(even, color="0.3", linewidth=1, linestyle=":")
            axes.set_title(wrap(name, 16))
            axes.set_xlabel(wrap(f"over {own[0].baseline}", 30), parse_math=False)
        panels[1].tick_params(labelleft=False)
    else:
        profiles = bottom.subplots()
    _profiles(profiles, shown, split, colours)
    profiles.set_xlabel(measure)
    return figure


def _intervals(
    axes: Axes, found: dict[str, Estimate], labels: dict[str, str], colours: dict[str, Any]
) -> None:
    axes.use_sticky_edges = False  # or a bar's end would be the edge of the panel
    for row, (label, (value, low, high)) in enumerate(found.items()):
        if low is not None:
            axes.barh(row, high - low, 0.6, low, color=colours[label], alpha=0.7)
        axes.vlines(
            value, row - 0.3, row + 0.3, "black" if low is not None else colours[label], lw=2
        )
    axes.set_yticks(range(len(labels)), labels.values(), parse_math=False)
    axes.set_ylim(len(labels) - 0.5, -0.5)
    axes.xaxis.set_major_locator(MaxNLocator(4))
    axes.tick_params(left=False)
    axes.grid(axis="x", alpha=0.3)
    axes.spines[["top", "right", "left"]].set_visible(False)


def _profiles(axes: Axes, shown: Sequence[Scores], split: str, colours: dict[str, Any]) -> None:
    by_label = {scores.label: scores.normalised(split) or [] for scores in shown}
    every = np.concatenate([runs for games in by_label.values() for runs in games])
    thresholds = np.linspace(min(0, every.min()) - 0.02, max(1, every.max()) + 0.02, 101)
    for label, games in by_label.items():
        shares, low, high = performance_profile(games, thresholds)
        axes.plot(thresholds, shares, color=colours[label])
        if low is not None:
            alpha = min(0.2, 1 / len(shown))
            axes.fill_between(thresholds, low, high, color=colours[label], alpha=alpha, linewidth=0)
    axes.set(title="performance profiles", ylabel="share of runs that score higher")
    axes.grid(alpha=0.3)
    axes.spines[["top", "right"]].set_visible(False)
