"""The commands that play stored agents: their flags and tables."""

import logging
from collections.abc import Mapping, Sequence
from itertools import groupby
from typing import Any

from train_procgen.cli.flags import Flags
from train_procgen.cli.screen import progress_bar, say, show_table
from train_procgen.evaluation.collecting import collect
from train_procgen.evaluation.evaluator import Evaluator
from train_procgen.evaluation.mc_dropout import compare_dropout
from train_procgen.evaluation.report import evaluate
from train_procgen.runtime.ranks import Ranks
from train_procgen.settings.environment import EnvConfig
from train_procgen.settings.evaluation import AgentConfig
from train_procgen.settings.options import Options
from train_procgen.settings.training import ComputeConfig

log = logging.getLogger(__name__)
Entry = Mapping[str, Any]


def evaluation_flags(command: str, about: str, own: type[Options]) -> Flags:
    """Make the parser of one of these commands, with the options `own` first."""
    flags = Flags(command, about)
    flags.add_paths("PATH [PATH ...]", "a run folder, a folder of them or a checkpoint")
    flags.add_group(own)
    flags.add_group(AgentConfig)
    flags.add_group(EnvConfig, inherited=True)
    flags.add_group(ComputeConfig)
    return flags


def run_evaluate(given: dict[str, Any], world: Ranks) -> None:
    evaluate(Evaluator(given, world, progress_bar), given["paths"], show=_show_evaluation)


def run_dropout(given: dict[str, Any], world: Ranks) -> None:
    compare_dropout(Evaluator(given, world, progress_bar), given["paths"], _show_dropout)


def run_collect(given: dict[str, Any], world: Ranks) -> None:
    made = collect(Evaluator(given, world, progress_bar), given["paths"])
    if world.is_root:
        say(
            f"{given['output']} holds {made['episodes']:,} episode(s) of {made['steps']:,} steps "
            f"in all, with a mean return of {made['mean_return']:.2f}"
        )


def run_render(given: dict[str, Any], world: Ranks) -> None:
    from train_procgen.evaluation.video import render  # FFmpeg takes memory

    world.from_root(lambda: render(Evaluator(given, Ranks.alone(), progress_bar), given["paths"]))


def _show_evaluation(report: Entry) -> None:
    header = ["levels", "episodes", "return", "95% interval", "std", "length", "won", "normalized"]
    by_checkpoint: list[list[Entry]] = []
    for entry in report["results"]:  # a second range of levels follows the training levels
        if entry["levels"] not in ("test", "other"):
            by_checkpoint.append([])
        by_checkpoint[-1].append(entry)
    for gap, entries in zip(report["gaps"], by_checkpoint, strict=True):
        say(_heading(entries[0]))
        rows = []
        for entry in entries:
            name = f"{entry['levels']}: {EnvConfig.pick(entry).levels_in_words}"
            rows.append(["chosen" if "by_level" in entry else name, *_score_cells(entry)])
            parts = entry.get("by_game", {}) | entry.get("by_level", {})
            if entry.get("overlap") and entry["new_layouts"]:
                parts |= {"new layouts": entry["new_layouts"]}
            rows += [[f"  {part}", *_score_cells(score)] for part, score in parts.items()]
        if gap["gap"] is not None:
            rows.append(["gap", "", _number(gap["gap"]), _interval(gap)])
        show_table(header, rows, text_columns=1)
        if (overlap := entries[-1].get("overlap")) is not None:
            say(f"{overlap:.1%} of the test episodes repeat the layout of a training level")
        _warn_of_capped(entries)
        say("" if gap["gap"] is not None else f"no gap: {gap['reason']}\n")
    for (runs, update), group in groupby(report["summaries"], lambda s: (s["runs"], s["update"])):
        say(f"over {len(runs)} seeds{_at(update)}: {', '.join(runs)}")
        rows = [[s["levels"], _number(s["mean_return"]), _interval(s)] for s in group]
        show_table(["levels", "return", "95% interval over runs"], rows, text_columns=1)


def _show_dropout(results: Sequence[Entry]) -> None:
    levels = EnvConfig.pick(results[0]).levels_in_words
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
    header = ["rate", "most likely action differs", "mutual information (nats)", "value std"]
    show_table(header, rows, text_columns=1)


def _warn_of_capped(entries: Sequence[Entry]) -> None:
    if capped := sum(entry["capped_episodes"] for entry in entries):
        log.warning(
            f"{capped} of {sum(entry['episodes'] for entry in entries)} episodes were "
            "cut off at the cap on steps, and count with their return so far (--max_steps)"
        )


def _heading(entry: Entry) -> str:
    how = ", acting greedily" if entry.get("greedy") else ""
    return f"{entry['run']}{_at(entry['update'])}: {EnvConfig.pick(entry).title}{how}"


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
