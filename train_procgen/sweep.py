"""Train and evaluate methods x games x seeds from one TOML file. Run it again to continue."""

import logging
import os
import shlex
import shutil
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from pathlib import Path
from statistics import mean
from typing import Any

from train_procgen.cli.command import run_command
from train_procgen.cli.flags import Flags
from train_procgen.cli.screen import duration, say, show_table
from train_procgen.errors import Interrupted, RunError, UsageError
from train_procgen.runtime.ranks import Ranks
from train_procgen.settings.kinds import Pattern, Switch, Whole
from train_procgen.settings.options import Options, option
from train_procgen.settings.training import ACCEPT_CODE_CHANGE
from train_procgen.storage.files import make_folder
from train_procgen.storage.study import write_methods
from train_procgen.sweeps import edits, slurm
from train_procgen.sweeps.file import Sweep, read_sweep, within
from train_procgen.sweeps.local import commands_of, run_here
from train_procgen.sweeps.state import (
    DONE,
    FAILED,
    FAILURE,
    OUTPUT,
    RUNNING,
    STATES,
    WAITING,
    CheckedRun,
    check_run,
)

log = logging.getLogger("train_procgen")  # under `python -m`, this module is named __main__


@dataclass(frozen=True, kw_only=True)
class SweepConfig(Options):
    """What to do."""

    jobs: int | None = option(
        None,
        Whole(1, 10_000),
        "the number of runs at once (default: 1, or with --slurm all that fit)",
    )
    only: str | None = option(
        None,
        Pattern(".+", "PATTERN", "a run's name"),
        "take only the runs whose names match, as in 'PPO/*/seed-0'",
    )
    dry_run: bool = option(False, Switch(), "check the runs, and list them with their commands")
    status: bool = option(False, Switch(), "show each run's state, progress and time left")
    slurm: bool = option(False, Switch(), "submit the runs as a Slurm job array")
    accept_code_change: bool = option(False, Switch(), ACCEPT_CODE_CHANGE)


def run_sweep(given: dict[str, Any], world: Ranks) -> None:
    if len(given["paths"]) != 1:
        raise UsageError("give one sweep file (see docs/sweeps.md)")
    if world.size > 1:
        raise UsageError("a sweep starts mpiexec itself: run it alone, with ranks = N in its file")
    [path], config = given["paths"], SweepConfig.pick(given)
    study = read_sweep(Path(path).expanduser())
    chosen = [run for run in study.runs if fnmatchcase(run.name, config.only or "*")]
    if not chosen:
        raise UsageError(f"--only {config.only} matches no run, such as {study.runs[0].name}")
    slurm.options_of(study)
    if config.slurm and not (config.dry_run or config.status or shutil.which("sbatch")):
        raise UsageError("--slurm is not allowed: there is no sbatch on this host")
    runs_here = not (config.slurm or config.status or config.dry_run)
    methods = {run.method_folder for run in chosen}
    kin = [run for run in study.runs if run.method_folder in methods]  # they share their code
    with within(path):
        found = edits.as_found(study.runs)
    runs = []
    for run in chosen:
        with within(f"{path}: {run.name}"):
            jobs = min(config.jobs or 1, len(chosen)) if runs_here else None
            runs.append(check_run(found.get(run.name, run), jobs))
    for warning in dict.fromkeys(warning for checked in runs for warning in checked.warnings):
        if not config.status:
            log.warning(warning)
    if not config.accept_code_change:
        edits.require_same_code(found.get(run.name, run) for run in kin)
    if config.status:
        _show_status(runs, slurm.queued(study))
    elif config.dry_run:
        _list(runs)
    else:
        for run in kin:
            if run.name in found:
                edits.move_run(found[run.name].folder, run)
            edits.relabel(run)
        runs = [replace(checked, run=run) for checked, run in zip(runs, chosen, strict=True)]
        going_on = {c.run.method_folder for c in runs if config.accept_code_change or not c.is_done}
        edits.record_code(run for run in kin if run.method_folder in going_on)
        _run(study, runs, config)


def _run(study: Sweep, runs: Sequence[CheckedRun], config: SweepConfig) -> None:
    is_a_task = study.path.parent.parent.name == slurm.FOLDER
    queued = {} if is_a_task else slurm.queued(study)
    undone = [checked for checked in runs if not checked.is_done]
    todo = [checked for checked in undone if checked.run.name not in queued]
    with_slurm = f", {len(undone) - len(todo)} with Slurm" if len(undone) > len(todo) else ""
    say(f"{len(runs)} run(s): {len(runs) - len(undone)} done{with_slurm}, {len(todo)} to do")
    if not is_a_task:
        make_folder(study.log_dir)
        write_methods(study.log_dir, study.labels)
    if config.slurm and todo:
        slurm.submit(study, [checked.run for checked in todo], config.jobs)
        return
    ended = run_here(todo, config.jobs or 1) if todo else {}
    for name, refusal in ended.items():
        if isinstance(refusal, UsageError):
            raise UsageError(f"{name}: {refusal}")
    failed = [checked for checked in todo if ended.get(checked.run.name) == FAILED]
    unfinished = sum(ended.get(checked.run.name) not in (DONE, FAILED) for checked in todo)
    if unfinished:
        say(f"stopped with {unfinished} run(s) unfinished. Run the same command to continue")
    if failed:
        reasons = [f"\n  {c.run.folder / OUTPUT}: {_failure(c)}" for c in failed]
        raise RunError(f"{len(failed)} of {len(runs)} run(s) failed:{''.join(reasons)}")
    if unfinished:
        raise Interrupted
    if len(todo) == len(undone):
        say(f"For the table, run: train-procgen graph {shlex.quote(str(study.log_dir))}")


def _list(runs: Sequence[CheckedRun]) -> None:
    for checked in runs:
        run, spec = checked.run, checked.spec
        say(f"{run.name}: {checked.state()}, {spec.updates * spec.global_batch:,} steps")
        launcher = ["mpiexec", "-np", str(run.ranks)] if run.ranks > 1 else []
        for command in commands_of(checked):
            say(f"  {shlex.join([*launcher, 'train-procgen', *command])}")
    steps = sum(checked.spec.updates * checked.spec.global_batch for checked in runs)
    say(f"{len(runs)} run(s) of {steps:,} steps in all")


def _show_status(runs: Sequence[CheckedRun], queued: dict[str, str]) -> None:
    """A run that has no pace of its own yet is taken to have the mean of its method's runs."""
    progress = {checked.run.name: checked.progress() for checked in runs}
    paces: dict[str, list[float]] = {}
    for checked in runs:
        if pace := progress[checked.run.name].pace:
            paces.setdefault(checked.run.settings["label"], []).append(pace)
    rows, seconds = [], list[float | None]()
    for checked in sorted(runs, key=lambda checked: checked.run.name):
        state, own = checked.state(), progress[checked.run.name]
        if state != DONE and checked.run.name in queued:
            state = WAITING if queued[checked.run.name] == "PENDING" else RUNNING
        pace = own.pace or mean(paces.get(checked.run.settings["label"], [0]))
        left = pace * max(0, own.total - own.done) if pace else None
        seconds += [] if state == DONE else [left]
        time_left = "" if state == DONE else "?" if left is None else duration(left)
        if state == RUNNING and checked.is_trained:
            time_left = "evaluating"
        done = min(own.done, own.total)
        rows.append(
            [checked.run.name, state, f"{done}/{own.total}", f"{done / own.total:.0%}", time_left]
        )
    show_table(["run", "state", "updates", "", "time left"], rows, text_columns=2)
    counts = Counter(row[1] for row in rows)
    say(", ".join(f"{counts[state]} {state}" for state in STATES if counts[state]))
    if known := [each for each in seconds if each]:
        about, at_once = "about" if None not in seconds else "at least", max(1, counts[RUNNING])
        total = duration(max(*known, sum(known) / at_once))
        say(f"{about} {total} of training left, {at_once} run(s) at a time")
    for checked, row in zip(sorted(runs, key=lambda c: c.run.name), rows, strict=True):
        if row[1] == FAILED:
            say(f"{checked.run.folder / OUTPUT}: {_failure(checked)}")


def _failure(checked: CheckedRun) -> str:
    path = checked.run.folder / FAILURE
    return path.read_text(errors="replace").strip() if os.path.exists(path) else "it failed"


def main(argv: Sequence[str] | None = None) -> None:
    codes = "Exit codes: 0 all done, 1 some runs failed, 2 bad input, 75 stopped and saved."
    flags = Flags("sweep", f"{__doc__} {codes}")
    flags.add_paths("FILE", "the sweep's TOML file")
    flags.add_group(SweepConfig)
    run_command(flags, run_sweep, argv)


if __name__ == "__main__":
    main()
