"""Runs every comparison and prints a Markdown table. Linux on x86-64, with a C compiler."""

import argparse
import os
import re
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import chain
from pathlib import Path
from statistics import median

from benchmarks import probes, trunks
from benchmarks.contenders import Job, ours, take_turns, warmed_up
from train_procgen.runtime.host import cpu_has, has_bfloat16

Row = tuple[str, str]  # a measure and its result

CORES = sorted(os.sched_getaffinity(0))
SHORT = "--nsteps 32 --nminibatches 1"  # an eighth of an update, with the default minibatch
FAST = "--preset fast"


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
    with warmed_up({"ours": ours("--save_interval 1")}) as jobs:
        job = jobs["ours"]
        speed, top = take_turns({"ours": job.speed, "limit": probes.limit(CORES)}, 3).values()
        yield "steps/s at the defaults", spread(speed)
        yield "the direct limit in steps/s", spread(top)
        yield "our speed over the direct limit", ratio(speed, top, ".0%")
        peak, shared = job.peak_gigabytes(), job.library_gigabytes()
        yield "peak memory per rank", f"{peak:.2f} GB, of which ranks share {shared:.2f}"
        yield "where the time goes", shares(job)


def width(_: str) -> Iterator[Row]:
    with warmed_up({"ours": ours(f"{SHORT} --width 2")}) as jobs:
        measures = {"ours": jobs["ours"].speed, "limit": probes.limit(CORES, width=2)}
        speed, top = take_turns(measures, 3).values()
        yield "steps/s with `--width 2`", spread(speed)
        yield "that over its own direct limit", ratio(speed, top, ".0%")


def kernels(_: str) -> Iterator[Row]:
    precisions = ["float32", "bfloat16"] if has_bfloat16() else ["float32"]
    others = {p: ours(f"{SHORT} --kernel tensorflow --precision {p}") for p in precisions}
    with warmed_up({"native": ours(SHORT)} | others) as jobs:
        found = speeds(jobs, 3)
    for name in others:
        yield f"us against `--kernel tensorflow` in {name}", ratio(found["native"], found[name])
    for build, values in take_turns(probes.builds(), 5).items():
        yield f"the kernel's milliseconds per step on one core, {build}", spread(values, ".2f")


def stages(_: str) -> Iterator[Row]:
    seconds = take_turns(trunks.step_times(), 21)
    built_in = seconds.pop("built-in")
    for name, own in seconds.items():
        yield f"speed on one thread against the built-in trunk, with {name}", ratio(built_in, own)
    flags = f"{SHORT} --network layer_norm:trunk"
    example = ["env", f"PYTHONPATH={trunks.EXAMPLES}", *ours(flags)]
    with warmed_up({"example": example, "built-in": ours(SHORT)}) as jobs:
        normalized, default = speeds(jobs, 5).values()
    yield "a run of `layer_norm:trunk` against the default", ratio(normalized, default)


def fast(_: str) -> Iterator[Row]:
    one, two = CORES[:1], CORES[:2]
    commands = {
        "defaults": ours(SHORT, cores=one),
        "1 core": ours(FAST, cores=one),
        "2 threads": ours(FAST, cores=two),
        "2 ranks": ours(FAST, ranks=2, cores=two),
    }
    with warmed_up(commands) as jobs:
        # An update of the preset is too brief for a turn: four take as long as a short update.
        turns = {n: partial(job.speed, 1 if n == "defaults" else 4) for n, job in jobs.items()}
        default, alone, threads, pair = take_turns(turns, 5).values()
        yield "steps/s of the preset on 1 core", spread(alone)
        yield "that against the defaults", ratio(alone, default, ".1f")
        yield "the preset with 2 threads, against 1 core", ratio(threads, alone)
        yield "the preset on 2 ranks, against 1 core", ratio(pair, alone)
        yield "the preset's peak memory", f"{jobs['1 core'].peak_gigabytes():.2f} GB"


def rivals(sb3_python: str) -> Iterator[Row]:
    script = str(Path(__file__).with_name("sb3_ppo.py").absolute())
    sb3 = [str(Path(sb3_python).absolute()), script, *SHORT.split(), "--threads", str(len(CORES))]
    theirs = {"Stable-Baselines3": sb3, "the same, channels-last": [*sb3, "--channels_last"]}
    with warmed_up({"ours": ours(SHORT)} | theirs) as jobs:
        found = speeds(jobs, 3)
        for rival in theirs:
            memory = f"{jobs[rival].peak_gigabytes():.1f} GB"
            yield f"steps/s of {rival}", f"{spread(found[rival])}, in {memory}"
            yield "us against it", ratio(found["ours"], found[rival])


def ranks(_: str) -> Iterator[Row]:
    short, two = SHORT, CORES[:2]
    commands = {
        "1 rank": ours(short, cores=two[:1]),
        "2 ranks": ours(short, ranks=2, cores=two),
        "4 ranks": ours(short, ranks=4, cores=two),
        "2 + 2 ranks": ours(f"{short} --test_worker_interval 2", ranks=4, cores=two),
    }
    with warmed_up(commands) as jobs:
        one, pair, four, tested = speeds(jobs, 5).values()
        yield "2 ranks on 2 cores, against 1 rank on 1 core", ratio(pair, one)
        yield "4 ranks on 2 cores, against 2 ranks", ratio(four, pair)
        yield "2 learners with 2 test workers, against none", ratio(tested, pair)
        yield "where the time goes on 2 ranks", shares(jobs["2 ranks"])
    sums = {f"milliseconds per all-reduce on {n} ranks": probes.allreduce(n, two) for n in (2, 4)}
    for name, milliseconds in take_turns(sums, 3).items():
        yield name, spread(milliseconds, ".1f")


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
    yield "time per step with ten times the environments", ratio(few, many)
    yield "memory that they add", f"{large - small:.2f} GB, for {owed:.2f} GB of rollout and games"


def evaluation(_: str) -> Iterator[Row]:
    native, bare, by_tensorflow = take_turns(probes.evaluation(), 3).values()
    yield "steps/s of `evaluate`", spread(native)
    yield "that against the bare forward pass", ratio(native, bare)
    yield "that against `--kernel tensorflow` in float32", ratio(native, by_tensorflow)


def ceiling(_: str) -> Iterator[Row]:
    yield "the host's ceiling on the GPU's path, in steps/s", spread(probes.host_ceiling())


def main() -> None:
    of_the_network = (headline, width, kernels, stages, fast)
    others = (rivals, ranks, environments, evaluation, ceiling)
    parts = {part.__name__: part for part in (*of_the_network, *others)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sb3_python", help="the Python that has Stable-Baselines3")
    parser.add_argument("--only", nargs="+", choices=parts, default=list(parts))
    flags = parser.parse_args()
    cpu = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())[0]
    print(f"{len(CORES)} cores of {cpu}, {'AVX-512' if cpu_has('AVX512F') else 'AVX2'}\n")
    table = (row for name in flags.only for row in parts[name](flags.sb3_python))
    for row in chain([("measure", "median (range)"), ("---", "---")], table):
        print(f"| {' | '.join(row)} |", flush=True)


if __name__ == "__main__":
    main()
