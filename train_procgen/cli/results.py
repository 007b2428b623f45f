"""The tables of evaluate, dropout and graph."""

from collections.abc import Mapping, Sequence
from itertools import groupby
from typing import Any

from train_procgen.cli.screen import say, show_table, wrap
from train_procgen.runtime.launcher import terminal_width
from train_procgen.settings.environment import EnvConfig

Entry = Mapping[str, Any]
_METHOD_WIDTH = 18


def describe_levels(env: EnvConfig) -> str:
    levels = env.levels
    if not env.num_levels and env.distribution_mode != "exploration":
        return "unlimited"
    return f"{levels.start} to {levels.stop - 1}" if len(levels) > 1 else str(levels.start)


def show_evaluation(report: Mapping[str, Any], ranges: Sequence[int]) -> None:
    """`ranges` has the number of results that belong to each checkpoint."""
    header = ["levels", "episodes", "return", "95% interval", "std", "length", "won", "normalised"]
    results, gaps = iter(report["results"]), report["gaps"]
    for gap, count in zip(gaps, ranges, strict=True):
        entries = [next(results) for _ in range(count)]
        say(_heading(entries[0]))
        rows = []
        for entry in entries:
            name = f"{entry['levels']}: {describe_levels(EnvConfig.pick(entry))}"
            rows.append([name, *_score_cells(entry)])
            rows += [[f"  {g}", *_score_cells(s)] for g, s in entry.get("by_game", {}).items()]
        if gap["gap"] is not None:
            rows.append(["gap", "", _number(gap["gap"]), _interval(gap)])
        show_table(header, rows, text_columns=1)
        _warn_of_capped(entries)
        say("" if gap["gap"] is not None else f"no gap: {gap['reason']}\n")
    for (runs, update), group in groupby(report["summaries"], lambda s: (s["runs"], s["update"])):
        say(f"over {len(runs)} seeds{_at(update)}: {', '.join(runs)}")
        rows = [[s["levels"], _number(s["mean_return"]), _interval(s)] for s in group]
        show_table(["levels", "return", "95% interval over runs"], rows, text_columns=1)


def show_dropout(results: Sequence[Entry]) -> None:
    levels = describe_levels(EnvConfig.pick(results[0]))
    say(f"{_heading(results[0])}, levels {levels}, {results[0]['episodes']} episodes a row")
    rows = []
    for entry in results:
        name = f"averaged over {entry['samples']}" if entry["samples"] > 1 else entry["dropout"]
        row = [name, f"{entry['rate']:g}", _number(entry["mean_return"]), _interval(entry)]
        if paired := entry.get("difference"):
            row += [f"{paired['mean']:+.2f}", _interval(paired)]
        rows.append(row)
    header = ["dropout", "rate", "return", "95% interval", "minus off", "95%, paired"]
    show_table(header, rows, text_columns=1)
    _warn_of_capped(results)
    say("\nhow much the masks disagree, per frame")
    rows = [
        [f"{e['rate']:g}", f"{e['action_disagreement']:.1%}"]
        + [f"{e[key]:.4f}" for key in ("mutual_information", "value_std")]
        for e in results
        if "value_std" in e
    ]
    header = ["rate", "likeliest action differs", "mutual information (nats)", "value std"]
    show_table(header, rows, text_columns=1)


def show_paper_table(about: str, header: list[str], blocks: list[list[list[str]]]) -> None:
    """Methods that do not fit side by side go into a further table."""
    say(about)
    gap = [[""] * len(header)]
    rows = [row for block in blocks for row in gap + block][1:]
    room = min(terminal_width() or 160, 160) - max(len(row[0]) for row in rows)
    count = max(1, room // (_METHOD_WIDTH + 2))
    for first in range(1, len(header), count):
        labels = [wrap(label, _METHOD_WIDTH) for label in header[first : first + count]]
        cells = [[row[0], *row[first : first + count]] for row in rows]
        show_table([header[0], *labels], cells, text_columns=1)
        say("")


def _warn_of_capped(entries: Sequence[Entry]) -> None:
    if capped := sum(entry["capped_episodes"] for entry in entries):
        say(
            f"warning: {capped} of {sum(entry['episodes'] for entry in entries)} episodes were "
            "cut off at the cap on steps, and count with their return so far (--max_steps)"
        )


def _heading(entry: Entry) -> str:
    return f"{entry['run']}{_at(entry['update'])}: {EnvConfig.pick(entry).title}"


def _at(update: int | None) -> str:
    return "" if update is None else f" at update {update}"


def _score_cells(score: Entry) -> list[str]:
    return [
        str(score["episodes"]),
        _number(score["mean_return"]),
        _interval(score),
        _number(score["std_return"]),
        f"{score['mean_length']:.0f}",
        "-" if score["win_rate"] is None else f"{score['win_rate']:.0%}",
        _number(score["normalized_return"], 3),
    ]


def _number(value: float | None, digits: int = 2) -> str:
    return "-" if value is None else f"{value:.{digits}f}"


def _interval(entry: Entry) -> str:
    return "-" if entry["ci_low"] is None else f"{entry['ci_low']:.2f} to {entry['ci_high']:.2f}"
