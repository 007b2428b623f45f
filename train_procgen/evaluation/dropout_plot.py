"""Draws the dropout command's results."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure

Entry = Mapping[str, Any]
_COLOURS = {"off": "0.35", "on": "tab:orange", "averaged": "tab:blue"}


def plot_dropout(comparisons: Sequence[Sequence[Entry]], path: Path, file_format: str) -> None:
    """Draw a row of panels per checkpoint. Each comparison's first entry is for dropout off."""
    figure = Figure(figsize=(13, 3.5 * len(comparisons)), layout="constrained")
    strips = figure.subfigures(len(comparisons), 1, squeeze=False)[:, 0]
    for strip, results in zip(strips, comparisons, strict=True):
        off = results[0]
        title = f"{off['checkpoint']}: {off['env_name']}, {off['episodes']} episodes per point"
        strip.suptitle(title, parse_math=False)
        returns, differences, actions, values = strip.subplots(1, 4, sharex=True)
        spread = 0.02 * max(entry["rate"] for entry in results)  # keeps error bars apart
        for name, shift in (("off", 0.0), ("on", -spread), ("averaged", spread)):
            for index, entry in enumerate(e for e in results if e["dropout"] == name):
                label = f"averaged over {entry['samples']}" if name == "averaged" else name
                rate = entry["rate"] + shift
                _point(returns, rate, entry["mean_return"], entry, name, None if index else label)
                if paired := entry.get("difference"):
                    _point(differences, rate, paired["mean"], paired, name, None)
        differences.axhline(0, color=_COLOURS["off"], linewidth=1)
        averaged = sorted((e for e in results if "value_std" in e), key=lambda e: e["rate"])
        for axes, key in ((actions, "action_disagreement"), (values, "value_std")):
            axes.plot([e["rate"] for e in averaged], [e[key] for e in averaged], "o-")
            axes.set_ylim(bottom=0)
        strip.legend(*returns.get_legend_handles_labels(), loc="outside lower left", ncols=3)
        for axes, heading in (
            (returns, "mean return, 95% interval"),
            (differences, "paired difference from dropout off"),
            (actions, "pairs of masks that disagree on the action"),
            (values, "standard deviation of the value over masks"),
        ):
            axes.set_title(heading, fontsize="medium")
            axes.set_xlabel("dropout rate")
            axes.grid(alpha=0.3)
    figure.savefig(path, format=file_format, dpi=120)


def _point(axes: Axes, x: float, y: float, interval: Entry, name: str, label: str | None) -> None:
    half = None if interval["ci_high"] is None else interval["ci_high"] - y
    axes.errorbar(x, y, half, fmt="o", capsize=3, color=_COLOURS[name], label=label)
