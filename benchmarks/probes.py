"""The measures that are not training jobs: the machine's limit, MPI, evaluation and the games."""

import subprocess
import time
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import numpy as np
import psutil

from benchmarks.contenders import Measure, on_ranks
from train_procgen.build import build
from train_procgen.config.environment import EnvConfig
from train_procgen.config.games import FRAME_SHAPE
from train_procgen.config.training import TrainConfig
from train_procgen.config.user_code import UserCode
from train_procgen.envs.procgen import make_procgen
from train_procgen.evaluation.actors import Actor
from train_procgen.evaluation.episodes import play_episodes
from train_procgen.evaluation.levels import LevelSet, plan_episodes
from train_procgen.networks.spec import NetworkSpec
from train_procgen.parallel.ranks import Ranks
from train_procgen.parallel.workers import WorkerGroup

FLOP_PER_STEP = 612e6  # one forward pass to act, and three epochs of forward and backward
STARPILOT = EnvConfig(env_name="starpilot")


def limit(precision: str, cores: Sequence[int], scratch: Path) -> Measure:
    """The steps per second that the cores' bare multiply-add rate would allow."""
    program, source = scratch / f"peak-{precision}", Path(__file__).with_name("peak.c")
    defines = ["-DBFLOAT16"] if precision == "bfloat16" else []
    subprocess.run(["cc", "-O2", "-march=native", *defines, "-o", program, source], check=True)

    def measure() -> float:
        loops = [
            subprocess.Popen(["taskset", "-c", str(core), program], stdout=subprocess.PIPE)
            for core in cores
        ]
        return sum(float(loop.communicate()[0]) for loop in loops) * 1e9 / FLOP_PER_STEP

    return measure


def allreduce(ranks: int, cores: Sequence[int]) -> Measure:
    """Milliseconds, with no rank waiting for another's gradient."""
    argv = [*on_ranks(ranks, cores), "-m", "benchmarks.allreduce"]
    return lambda: float(subprocess.check_output(argv, stdin=subprocess.DEVNULL))


def evaluation() -> dict[str, Measure]:
    """Frames per second of the evaluator, and of its forward pass alone."""
    config, workers = TrainConfig(device="cpu", seed=0), WorkerGroup(Ranks.alone())
    agent = build(config, NetworkSpec(), workers, UserCode({}), learning=False)
    actor, tasks = Actor(agent), plan_episodes(LevelSet("all", STARPILOT), 256, 0)
    frames = np.random.default_rng(0).integers(
        256, size=(actor.batch_size, *FRAME_SHAPE), dtype="u1"
    )
    play_episodes(tasks[:4], actor)

    def evaluate() -> float:
        start = time.perf_counter()
        return sum(e.length for e in play_episodes(tasks, actor)) / (time.perf_counter() - start)

    def forward() -> float:
        start = time.perf_counter()
        count = sum(len(agent.forward({"obs": frames})[0]) for _ in range(50))
        return count / (time.perf_counter() - start)

    return {"evaluate": evaluate, "forward": forward}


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
