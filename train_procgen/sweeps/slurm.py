"""Submits a sweep's runs as Slurm job arrays, and asks Slurm which of them it still has.

Each task is the sweep command with `--only`, on a copy of the file that later edits do not touch.
"""

import logging
import re
import shlex
import shutil
import subprocess
import tempfile
import time
from collections.abc import Sequence
from importlib import resources
from pathlib import Path

from train_procgen.errors import RunError, UsageError
from train_procgen.storage.files import naming, write_whole
from train_procgen.sweeps.file import Sweep, SweepRun
from train_procgen.sweeps.local import PROGRAM

log = logging.getLogger(__name__)
FOLDER = ".slurm"
_LARGEST_ARRAY = 1000  # Slurm's default limit is 1,001
_OURS = ("array", "ntasks", "requeue", "no-requeue", "open-mode", "chdir", "parsable", "wrap")


def options_of(sweep: Sweep) -> list[str]:
    """The table [slurm] as options of sbatch."""
    options = []
    for key, value in sweep.slurm.items():
        name = key.replace("_", "-")
        if name in _OURS or not re.fullmatch(r"[a-z][a-z-]+", name):
            raise UsageError(f"{sweep.path}: [slurm] cannot set {key}")
        if isinstance(value, list | dict):
            raise UsageError(f"{sweep.path}: [slurm] {key} takes one value")
        options += [f"--{name}"] * value if isinstance(value, bool) else [f"--{name}={value}"]
    return options


def submit(sweep: Sweep, runs: Sequence[SweepRun], at_once: int | None) -> None:
    """An array's tasks are all of one size, so there is an array for each number of ranks."""
    with naming(sweep.log_dir):
        (sweep.log_dir / FOLDER).mkdir(parents=True, exist_ok=True)
        stamp = time.strftime("%Y%m%d-%H%M%S-")
        folder = Path(tempfile.mkdtemp(prefix=stamp, dir=sweep.log_dir / FOLDER)).absolute()
        copy = shutil.copy(sweep.path, folder / "sweep.toml")
    body = (resources.files(__package__) / "array.sh").read_text()
    for ranks in dict.fromkeys(run.ranks for run in runs):
        names = [run.name for run in runs if run.ranks == ranks]
        for first in range(0, len(names), _LARGEST_ARRAY):
            tasks = names[first : first + _LARGEST_ARRAY]
            command = shlex.join([*PROGRAM, "sweep", str(copy)])
            script = (
                f"#!/bin/bash\nruns=({shlex.join(tasks)})\n"
                f'command=({command} "--only=${{runs[$SLURM_ARRAY_TASK_ID]}}")\n{body}'
            )
            output = f"{str(folder).replace('%', '%%')}/%A_%a.out"
            job = _slurm(
                *("sbatch", f"--job-name={sweep.path.stem}", f"--output={output}"),
                *("--nodes=1", "--signal=B:USR1@120"),  # the user's options may replace these
                *(*options_of(sweep), "--requeue", "--open-mode=append"),
                *(
                    f"--ntasks={ranks}",
                    f"--array=0-{len(tasks) - 1}{f'%{at_once}' if at_once else ''}",
                ),
                "--parsable",
                script=script,
            ).partition(";")[0]
            write_whole(folder / f"{job}.runs", "\n".join(tasks).encode())
            log.info(
                f"submitted job {job}, an array of {len(tasks)} run(s) on {ranks} rank(s) each"
            )


def queued(sweep: Sweep) -> dict[str, str]:
    """Slurm's state, such as RUNNING or PENDING, of each run that it has, by the run's name."""
    arrays = {path.stem: path for path in sweep.log_dir.glob(f"{FOLDER}/*/*.runs")}
    if not (arrays and shutil.which("squeue")):
        return {}
    states = {}
    for line in _slurm("squeue", "--noheader", "--array", "--format=%F %K %T").splitlines():
        job, task, state = line.split()
        if job in arrays and task.isdecimal():
            states[arrays[job].read_text("utf-8").splitlines()[int(task)]] = state
    return states


def _slurm(*argv: str, script: str = "") -> str:
    result = subprocess.run(argv, input=script, capture_output=True, text=True)
    if result.returncode:
        raise RunError(f"{argv[0]} failed: {' '.join(result.stderr.split())}")
    return result.stdout.strip()
