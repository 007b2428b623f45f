"""Refuses a run that its hosts cannot hold, before anything is allocated."""

import math

import numpy as np

from train_procgen.errors import UsageError
from train_procgen.networks.compute import is_bound_to_cpu, relative_activations, why_not_native
from train_procgen.networks.spec import NetworkSpec
from train_procgen.runtime import host
from train_procgen.runtime.workers import WorkerGroup
from train_procgen.settings.network import CONVOLUTIONAL
from train_procgen.settings.training import TrainConfig
from train_procgen.training.start import Start

# Lower bounds in bytes, so that no run is refused that would have fitted.
_LIBRARIES = 600e6
_GAME = 100e3
_WEIGHT = 24  # with one moment, the gradient, its flat copy, the step and the moment's update
_STEP_BESIDES_FRAME = 50
_ACTIVATIONS_PER_FRAME = 500e3  # at the default depths
_LEAST_MICROBATCH = 32


def check_hosts(start: Start, group: WorkerGroup) -> None:
    """All ranks call this together. If any host lacks the memory or the GPU, all refuse."""
    share, problem = host.share_host(group), None
    try:
        check_host(start, share)
    except UsageError as refusal:
        problem = refusal
    for found in group.world.exchange(problem):
        if found:
            raise found


def check_host(start: Start, share: host.Share) -> None:
    config, method = start.spec.config, start.method
    host.refuse_absent_gpu(config.device, config.precision)
    why_not_native(config, start.network)  # it refuses a --kernel native that cannot be had
    rollouts = max(1, method.algorithm.buffer_size) + ("next_obs" in method.needs())
    _check_memory(config, share, start.network, rollouts)


def _check_memory(
    config: TrainConfig, share: host.Share, network: NetworkSpec, rollouts: int
) -> None:
    """A learner holds that many `rollouts` at once, and a test worker one."""
    frame = math.prod(network.input_shape) * np.dtype(network.dtype).itemsize
    rollout = config.batch * (frame + _STEP_BESIDES_FRAME)
    weights = sum(map(math.prod, network.shapes().values()))
    game = _GAME if config.is_procgen and network.spaces.has_images else 0
    need = _LIBRARIES + rollout + config.num_envs * game + weights * _WEIGHT
    flags = f"--num_envs {config.num_envs} x --nsteps {config.nsteps}"
    if network.frame_stack > 1:
        flags += f" x --frame_stack {network.frame_stack}"
    if weights * _WEIGHT > rollout:
        flags += f" with {weights:,} weights"
    if is_bound_to_cpu(config) and network.trunk in CONVOLUTIONAL:
        size = config.microbatch_size or _LEAST_MICROBATCH
        scale = relative_activations(network)
        need += min(size, config.batch // config.nminibatches) * _ACTIVATIONS_PER_FRAME * scale
        flags += f" with --microbatch_size {size}" if config.microbatch_size else ""
    kept = (rollouts - 1) * rollout
    flags += f", with the {rollouts} rollouts that its method keeps," if kept else ""
    for count, total, limit, whose in (
        (
            share.ranks,
            share.ranks * need + share.learners * kept,
            host.memory_limit(),
            "the host has",
        ),
        (1, need + kept, host.process_memory_limit(), "ulimit leaves a rank"),
    ):
        if total > limit:
            raise UsageError(
                f"{flags} cannot fit in memory: {count} rank(s) would need at least "
                f"{total / 1e9:,.1f} GB ({rollouts * rollout / 1e9:,.1f} GB of rollout for each "
                f"learner), and {whose} {limit / 1e9:,.1f} GB"
            )
