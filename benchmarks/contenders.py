"""Real training jobs that take turns: all but one are suspended, so that they share the noise."""

import csv
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

Measure = Callable[[], float]


class Job:
    """A program that prints `update ... steps N` after each update. Its first is the warm-up."""

    def __init__(self, argv: Sequence[str], folder: Path) -> None:
        self._folder, self._steps = folder, 0
        self._job = subprocess.Popen(
            argv, cwd=folder, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, text=True
        )

    def speed(self, updates: int = 1) -> float:
        """Let it do more updates, and return their steps per second over all learners."""
        start, before = time.perf_counter(), self._steps
        processes = self._processes()
        for process in processes:
            process.resume()
        for _ in range(updates):
            self._steps = self._steps_after_next_update()
        seconds = time.perf_counter() - start
        for process in processes if before else self._processes():
            process.suspend()
        return (self._steps - before) / seconds

    def _steps_after_next_update(self) -> int:
        for line in self._job.stdout or ():
            if found := re.match(r"update.*?steps ([\d,]+)", line):
                return int(found[1].replace(",", ""))
        raise RuntimeError(f"{self._job.args!r} ended with code {self._job.wait()}")

    def peak_gigabytes(self) -> float:
        """Of the largest rank."""
        return self._largest("VmHWM")

    def library_gigabytes(self) -> float:
        """The part of that which is program code, held once for all ranks on a host."""
        return self._largest("RssFile")

    def _largest(self, figure: str) -> float:
        statuses = "".join(Path(f"/proc/{p.pid}/status").read_text() for p in self._processes())
        return max(map(int, re.findall(rf"{figure}:\s+(\d+)", statuses))) * 1024 / 1e9

    def time_split(self) -> dict[str, float]:
        """The seconds of the first update, the only one that was never suspended."""
        with (self._folder / "run" / "progress.csv").open() as file:
            first, *later = csv.DictReader(file)
        # These two are logged a row late, and in some rows a rank was suspended within them.
        for name in ("time/logging", "time/saving"):
            first[name] = min(float(row[name]) for row in later)
        return {name[5:]: float(first[name]) for name in first if name.startswith("time/")}

    def end(self) -> None:
        for process in self._processes() if self._job.poll() is None else []:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        self._job.wait()

    def _processes(self) -> list[psutil.Process]:
        launcher = psutil.Process(self._job.pid)
        return [*launcher.children(recursive=True), launcher]


def on_ranks(ranks: int, cores: Sequence[int] | None = None) -> list[str]:
    """The start of a command line that runs Python under mpiexec."""
    pinned = ["taskset", "-c", ",".join(map(str, cores))] if cores else []
    mpiexec = str(Path(sys.executable).with_name("mpiexec"))
    return [*pinned, mpiexec, "-np", str(ranks), sys.executable]


def ours(flags: str, *, ranks: int = 1, cores: Sequence[int] | None = None) -> list[str]:
    common = "-m train_procgen.train --env_name starpilot --seed 0 --device cpu --log_dir run"
    return [*on_ranks(ranks, cores), *common.split(), *flags.split()]


@contextmanager
def warmed_up(commands: Mapping[str, Sequence[str]]) -> Iterator[dict[str, Job]]:
    jobs: dict[str, Job] = {}
    with tempfile.TemporaryDirectory() as scratch:
        try:
            for name, argv in commands.items():
                jobs[name] = Job(argv, Path(tempfile.mkdtemp(dir=scratch)))
                jobs[name].speed()
            yield jobs
        finally:
            for job in jobs.values():
                job.end()


def take_turns(measures: Mapping[str, Measure], rounds: int) -> dict[str, list[float]]:
    results: dict[str, list[float]] = {name: [] for name in measures}
    for _ in range(rounds):
        for name, measure in measures.items():
            results[name].append(measure())
    return results
