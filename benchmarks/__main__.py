"""Runs every comparison and prints a Markdown table. Linux on x86-64, with a C compiler."""

import argparse
import os
import re
import tempfile
from collections.abc import Iterator, Sequence
from itertools import chain
from pathlib import Path
from statistics import median

from benchmarks import probes
from benchmarks.contenders import Job, ours, take_turns, warmed_up
from train_procgen.parallel.host import has_avx512, has_bfloat16

Row = tuple[str, str, str]  # measure, result, target

CORES = sorted(os.sched_getaffinity(0))
PRECISIONS = ["float32", "bfloat16"] if has_bfloat16() else ["float32"]
SHARE_TARGETS = {"float32": "60%" if has_avx512() else "70%", "bfloat16": "50%"}
SB3_TARGETS = {"float32": "3" if has_avx512() else "2.5", "bfloat16": "6"}


def spread(values: Sequence[float], form: str = ".0f") -> str:
    return f"{median(values):{form}} ({min(values):{form}} to {max(values):{form}})"


def ratio(top: Sequence[float], bottom: Sequence[float], form: str = ".2f") -> str:
    """Round by round, so that both sides of each ratio met the same conditions."""
    return spread([a / b for a, b in zip(top, bottom, strict=True)], form)


def shares(job: Job) -> str:
    seconds = job.time_split()
    del seconds["evaluation"]
    return ", ".join(f"{name} {part / sum(seconds.values()):.1%}" for name, part in seconds.items())


def speeds(jobs: dict[str, Job], rounds: int) -> dict[str, list[float]]:
    return take_turns({name: job.speed for name, job in jobs.items()}, rounds)


def headline(_: str) -> Iterator[Row]:
    commands = {p: ours(f"--precision {p} --save_interval 1") for p in PRECISIONS}
    with tempfile.TemporaryDirectory() as scratch, warmed_up(commands) as jobs:
        limits = {f"{p} limit": probes.limit(p, CORES, Path(scratch)) for p in PRECISIONS}
        found = take_turns({p: job.speed for p, job in jobs.items()} | limits, 3)
        for name, target in SHARE_TARGETS.items():
            if name not in jobs:
                yield f"share of the limit, {name}", "not measured", target
                continue
            top = found[f"{name} limit"]
            yield f"steps/s at the defaults, {name}", spread(found[name]), ""
            yield f"the limit in steps/s, {name}", spread(top), ""
            yield f"share of the limit, {name}", ratio(found[name], top, ".0%"), target
            peak, shared = jobs[name].peak_gigabytes(), jobs[name].library_gigabytes()
            memory = f"{peak:.2f} GB, of which ranks share {shared:.2f}"
            yield f"peak memory per rank, {name}", memory, "1.3 GB"
            yield f"where the time goes, {name}", shares(jobs[name]), ""


def rivals(sb3_python: str) -> Iterator[Row]:
    short = "--nsteps 32 --nminibatches 1"  # the default minibatch of 2,048
    script = str(Path(__file__).with_name("sb3_ppo.py").absolute())
    sb3 = [str(Path(sb3_python).absolute()), script, *short.split(), "--threads", str(len(CORES))]
    theirs = {"Stable-Baselines3": sb3, "the same, channels-last": [*sb3, "--channels_last"]}
    with warmed_up({p: ours(f"--precision {p} {short}") for p in PRECISIONS} | theirs) as jobs:
        found = speeds(jobs, 3)
        for rival in theirs:
            memory = f"{jobs[rival].peak_gigabytes():.1f} GB"
            yield f"steps/s of {rival}", f"{spread(found[rival])}, in {memory}", ""
            for name, target in SB3_TARGETS.items():
                result = ratio(found[name], found[rival]) if name in jobs else "not measured"
                yield f"{name} against it", result, target


def ranks(_: str) -> Iterator[Row]:
    short, two = "--num_envs 32 --nsteps 16 --nminibatches 1", CORES[:2]
    commands = {
        "1 rank": ours(short, cores=two[:1]),
        "2 ranks": ours(short, ranks=2, cores=two),
        "4 ranks": ours(short, ranks=4, cores=two),
        "2 + 2 ranks": ours(f"{short} --test_worker_interval 2", ranks=4, cores=two),
    }
    with warmed_up(commands) as jobs:
        one, pair, four, tested = speeds(jobs, 5).values()
        yield "2 ranks on 2 cores, against 1 rank on 1 core", ratio(pair, one), "1.85"
        yield "4 ranks on 2 cores, against 2 ranks", ratio(four, pair), "0.9"
        yield "2 learners with 2 test workers, against none", ratio(tested, pair), "0.8"
        yield "where the time goes on 2 ranks", shares(jobs["2 ranks"]), ""
    sums = {f"milliseconds per all-reduce on {n} ranks": probes.allreduce(n, two) for n in (2, 4)}
    for name, milliseconds in take_turns(sums, 3).items():
        yield name, spread(milliseconds, ".1f"), ""


def environments(_: str) -> Iterator[Row]:
    steps, counts = 4, (64, 640)
    commands = {
        f"{n} games": ours(f"--nsteps {steps} --num_envs {n} --nminibatches {n // 64}")
        for n in counts
    }
    with warmed_up(commands) as jobs:
        few, many = speeds(jobs, 3).values()
        small, large = (job.peak_gigabytes() for job in jobs.values())
    more = counts[1] - counts[0]
    owed = probes.gigabytes_of_games(more) + more * steps * 64 * 64 * 3 / 1e9
    yield "time per step with ten times the environments", ratio(few, many), "1 or less"
    yield "memory that they add", f"{large - small:.2f} GB", f"{owed:.2f} GB of rollout and games"


def evaluation(_: str) -> Iterator[Row]:
    played, bare = take_turns(probes.evaluation(), 3).values()
    yield "`evaluate` against the bare forward pass", ratio(played, bare), "0.75"


def main() -> None:
    parts = {part.__name__: part for part in (headline, rivals, ranks, environments, evaluation)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sb3_python", help="the Python that has Stable-Baselines3")
    parser.add_argument("--only", nargs="+", choices=parts, default=list(parts))
    flags = parser.parse_args()
    cpu = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())[0]
    print(f"{len(CORES)} cores of {cpu}, {'AVX-512' if has_avx512() else 'AVX2'}\n")
    table = (row for name in flags.only for row in parts[name](flags.sb3_python))
    for row in chain([("measure", "median (range)", "target"), ("---",) * 3], table):
        print(f"| {' | '.join(row)} |", flush=True)


if __name__ == "__main__":
    main()
