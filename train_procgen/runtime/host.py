"""Finds the cores, memory and GPUs of this rank's host, and this rank's share of them."""

import glob
import math
import os
import resource
import socket
from contextlib import suppress
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path

import joblib
import numpy as np
import psutil

from train_procgen.errors import UsageError
from train_procgen.runtime import cuda
from train_procgen.runtime.workers import WorkerGroup

_MAPPED_CODE = 1.5e9  # bytes of address space that the libraries map, at least, without using them


def cpu_has(feature: str) -> bool:
    """Whether this CPU has an instruction set, by NumPy's name for it, such as AVX2."""
    core = "core" if np.__version__.startswith("1.") else "_core"
    return bool(import_module(f"numpy.{core}._multiarray_umath").__cpu_features__.get(feature))


def has_bfloat16() -> bool:
    with suppress(OSError):
        return not {"avx512_bf16", "amx_bf16"}.isdisjoint(Path("/proc/cpuinfo").read_text().split())
    return False


def memory_limit() -> int:
    """The bytes that all ranks on this host can use: its memory, or the job's cgroup limit."""
    limits = [psutil.virtual_memory().total]
    with suppress(OSError):
        group = Path(Path("/proc/self/cgroup").read_text().split(":")[-1].strip())
        for folder in (group, *group.parents):
            with suppress(OSError, ValueError):  # no limit here, or "max"
                limits.append(int(Path(f"/sys/fs/cgroup{folder}/memory.max").read_text()))
    return int(min(limits))


def process_memory_limit() -> float:
    """The bytes that `ulimit -v` and `ulimit -d` leave for this process's data, or infinity."""
    limits = [math.inf]
    for kind, code in ((resource.RLIMIT_AS, _MAPPED_CODE), (resource.RLIMIT_DATA, 0)):
        if (limit := resource.getrlimit(kind)[0]) != resource.RLIM_INFINITY:
            limits.append(max(0, limit - code))
    return min(limits)


def has_gpu_driver() -> bool:
    """Whether the host has a GPU driver. This avoids TensorFlow, which takes seconds to load."""
    has_files = any(glob.glob(pattern) for pattern in ("/dev/nvidia*", "/dev/dxg", "/dev/kfd"))
    return has_files or bool(cuda.cards())


def refuse_absent_gpu(device: str, precision: str) -> None:
    """Refuse the settings that need a GPU, if the host has none."""
    if (device.startswith("gpu") or precision == "tf32") and not has_gpu_driver():
        flag = f"--device {device}" if device.startswith("gpu") else f"--precision {precision}"
        why = f" ({cuda.why_none_is_listed()})" if cuda.has_driver() else ""
        raise UsageError(f"{flag} is not allowed: the host has no GPU{why}; use auto")


@dataclass(frozen=True)
class Share:
    """One rank's part of its host."""

    threads: int
    turn: int  # this rank's index when the host's GPUs are assigned, learners first
    ranks: int  # how many ranks are on the host, including this one
    learners: int  # how many of those ranks are learners


def divide_cores(cores: int, ranks: int, index: int) -> int:
    """The threads of rank `index`: all cores are used, and every rank gets at least one."""
    return max(1, cores // ranks + (index < cores % ranks))


def share_host(workers: WorkerGroup, *, on_gpu: bool = False) -> Share:
    """Divide the cores among the ranks that may use them. All ranks call this together.

    Learners on the CPU divide all the cores, so that test workers cannot change their results.
    Playing is under a quarter of a learner's work, so each test worker also gets a quarter as many
    threads as a learner. With learners on GPUs, ranks need cores only for their games, and all get
    an equal share.
    """
    allowed = sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else []
    host, me = socket.gethostname(), workers.world.rank
    everyone = workers.world.exchange((host, allowed, workers.is_learner, on_gpu))
    local = [rank for rank, (name, *_) in enumerate(everyone) if name == host]
    learners = [rank for rank in local if everyone[rank][2]]
    in_turn = learners + [rank for rank in local if rank not in learners]
    rivals = [rank for rank in in_turn if everyone[rank][1] == allowed]
    rivals = [rank for rank in rivals if rank in learners and not everyone[rank][3]] or rivals
    cores = joblib.cpu_count()  # this respects CPU affinity and a container's quota
    if me in rivals:
        threads = divide_cores(cores, len(rivals), rivals.index(me))
    else:
        threads = math.ceil(cores / len(rivals) / 4)
    return Share(threads, in_turn.index(me), len(local), len(learners))
