"""The measures that are not training jobs: the machine's limit, MPI, evaluation and the games."""

import csv
import math
import subprocess
import tempfile
import time
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from pathlib import Path

import numpy as np
import psutil

from benchmarks.contenders import Measure, on_ranks, ours
from train_procgen.core.worker import make_worker
from train_procgen.envs.procgen import make_procgen
from train_procgen.evaluation.actors import Actor, play_episodes
from train_procgen.evaluation.levels import LevelSet, plan_episodes
from train_procgen.networks.kernel.library import path_of, usable_builds
from train_procgen.networks.kernel.trunk import NativeTrunk
from train_procgen.networks.spec import NetworkSpec
from train_procgen.runtime.ranks import Ranks
from train_procgen.runtime.workers import WorkerGroup
from train_procgen.settings.environment import EnvConfig
from train_procgen.settings.games import FRAME_SHAPE
from train_procgen.settings.network import DEPTHS
from train_procgen.settings.training import TrainConfig

STARPILOT = EnvConfig(env_name="starpilot")


def flop_per_step(width: int) -> float:
    """By direct convolution: one forward pass to act, and three epochs of forward and backward."""
    shapes = NetworkSpec(depths=tuple(width * depth for depth in DEPTHS)).impala_shapes()
    *kernels, dense = (shape for name, shape in shapes.items() if name.endswith("kernel"))
    sides = [FRAME_SHAPE[0] >> (layer + 4) // 5 for layer in range(len(kernels))]
    products = sum(side**2 * math.prod(k) for side, k in zip(sides, kernels, strict=True))
    return 10 * 2 * (products + math.prod(dense))


def limit(cores: Sequence[int], width: int = 1) -> Measure:
    """The steps per second that the cores' bare multiply-add rate would allow."""

    def measure() -> float:
        with tempfile.TemporaryDirectory() as scratch:
            program, source = Path(scratch, "peak"), Path(__file__).with_name("peak.c")
            subprocess.run(["cc", "-O2", "-march=native", "-o", program, source], check=True)
            loops = [
                subprocess.Popen(["taskset", "-c", str(core), program], stdout=subprocess.PIPE)
                for core in cores
            ]
            return sum(float(loop.communicate()[0]) for loop in loops) * 1e9 / flop_per_step(width)

    return measure


def builds() -> dict[str, Measure]:
    """The milliseconds that each build of the kernel spends on one environment step."""
    rng, shapes = np.random.default_rng(0), list(NetworkSpec().impala_shapes().values())[:-2]
    frames = rng.integers(256, size=(64, *FRAME_SHAPE), dtype="u1")
    weights = rng.normal(0, 0.05, sum(map(math.prod, shapes))).astype(np.float32)

    def measure(trunk: NativeTrunk) -> float:
        start = time.perf_counter()
        trunk.forward(frames, weights, None, keep=False)
        for _ in range(3):
            trunk.backward(frames, trunk.forward(frames, weights, None, keep=True))
        return (time.perf_counter() - start) / len(frames) * 1e3

    trunks = {b: NativeTrunk(path_of(b) or "", FRAME_SHAPE, DEPTHS) for b in usable_builds()}
    return {name: partial(measure, trunk) for name, trunk in trunks.items()}


def allreduce(ranks: int, cores: Sequence[int]) -> Measure:
    """Milliseconds, with no rank waiting for another's gradient."""
    argv = [*on_ranks(ranks, cores), "-m", "benchmarks.allreduce"]
    return lambda: float(subprocess.check_output(argv, stdin=subprocess.DEVNULL))


def host_ceiling(updates: int = 12) -> list[float]:
    """Each update's steps per second on the GPU's path, with a free trunk and free games."""
    steps = TrainConfig().batch
    flags = f"--xla --network benchmarks.free_trunk:trunk --total_timesteps {updates * steps}"
    with tempfile.TemporaryDirectory() as scratch:
        argv, root = [*ours(flags), "--log_dir", scratch], Path(__file__).parent.parent
        subprocess.check_output(argv, cwd=root, stdin=subprocess.DEVNULL)
        with Path(scratch, "progress.csv").open() as file:
            rows = list(csv.DictReader(file))[1:]  # the first update compiles
    elapsed, games = (
        [float(r[name]) for r in rows] for name in ("misc/time_elapsed", "time/games")
    )
    return list(steps / (np.diff(elapsed) - games[1:]))


def evaluation() -> dict[str, Measure]:
    """Frames per second of the evaluator, of its forward pass alone, and of it on TensorFlow."""
    workers, tasks = WorkerGroup(Ranks.alone()), plan_episodes(LevelSet("all", STARPILOT), 512, 0)
    native, other = (
        make_worker(TrainConfig(device="cpu", seed=0, kernel=kernel), NetworkSpec(), workers).policy
        for kernel in ("auto", "tensorflow")
    )
    frames = np.random.default_rng(0).integers(256, size=(256, *FRAME_SHAPE), dtype="u1")
    for policy in (native, other):
        play_episodes(tasks[:4], Actor(policy))

    def evaluate(actor: Actor) -> float:
        start = time.perf_counter()
        return sum(e.length for e in play_episodes(tasks, actor)) / (time.perf_counter() - start)

    def forward() -> float:
        start = time.perf_counter()
        count = sum(len(native.forward({"obs": frames})[0]) for _ in range(50))
        return count / (time.perf_counter() - start)

    return {
        "native": partial(evaluate, Actor(native)),
        "forward": forward,
        "tensorflow": partial(evaluate, Actor(other)),
    }


def gigabytes_of_games(count: int) -> float:
    """With the copy of their state that a run keeps. A fresh process has no freed heap to reuse."""
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(_gigabytes_of_games, count).result()


def _gigabytes_of_games(count: int) -> float:
    make_procgen(STARPILOT, 1, 0)  # the first one loads the assets, which all share
    before = psutil.Process().memory_info().rss
    games = make_procgen(STARPILOT, count, 0)
    games.step(np.zeros(count))
    saved = sum(state.nbytes for state in games.export_state() or [])
    return float(psutil.Process().memory_info().rss - before + saved) / 1e9
