"""Refuses a run that its hosts cannot hold, before anything is allocated."""

import math

import numpy as np

from train_procgen.config.training import TrainConfig
from train_procgen.errors import UsageError
from train_procgen.networks.spec import NetworkSpec
from train_procgen.parallel import host
from train_procgen.parallel.workers import WorkerGroup

# Lower bounds in bytes, so that no run is refused that would have fitted.
_LIBRARIES = 600e6
_GAME = 100e3
_WEIGHT = 12  # with its gradient and one moment
_STEP_BESIDES_FRAME = 50
_ACTIVATIONS_PER_FRAME = 500e3


def check_hosts(config: TrainConfig, workers: WorkerGroup, network: NetworkSpec) -> None:
    """All ranks call this together. If any host lacks the memory or the GPU, all refuse."""
    ranks, problem = host.share_host(workers).neighbours, None
    try:
        host.refuse_absent_gpu(config.device)
        _check_memory(config, ranks, network)
    except UsageError as refusal:
        problem = refusal
    for found in workers.world.exchange(problem):
        if found:
            raise found


def _check_memory(config: TrainConfig, ranks: int, network: NetworkSpec) -> None:
    frame = math.prod(network.input_shape) * np.dtype(network.dtype).itemsize
    rollout = config.batch * (frame + _STEP_BESIDES_FRAME)
    weights = sum(map(math.prod, network.shapes().values()))
    game = _GAME if config.is_procgen and network.spaces.has_images else 0
    need, limit = (
        _LIBRARIES + rollout + config.num_envs * game + weights * _WEIGHT,
        host.memory_limit(),
    )
    flags = f"--num_envs {config.num_envs} x --nsteps {config.nsteps}"
    if network.frame_stack > 1:
        flags += f" x --frame_stack {network.frame_stack}"
    if weights * _WEIGHT > rollout:
        flags += f" with {weights:,} weights"
    on_cpu = config.device == "cpu" or not host.has_gpu_driver()
    if config.microbatch_size and on_cpu and network.spaces.has_images:
        frames = min(config.microbatch_size, config.batch // config.nminibatches)
        need += frames * _ACTIVATIONS_PER_FRAME
        flags += f" with --microbatch_size {config.microbatch_size}"
    if need * ranks > limit:
        raise UsageError(
            f"{flags} cannot fit in memory: {ranks} rank(s) would need at least "
            f"{need * ranks / 1e9:,.1f} GB ({rollout / 1e9:,.1f} GB of rollout each), and the "
            f"host has {limit / 1e9:,.1f} GB"
        )
