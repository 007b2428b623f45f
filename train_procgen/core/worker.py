"""`Worker`: what one rank of a run computes with, whatever its algorithm."""

from dataclasses import dataclass, field
from functools import partial
from typing import TypeVar

import numpy as np

from train_procgen.core.policy import Policy
from train_procgen.core.stopwatch import Stopwatch
from train_procgen.networks.compute import Compute, choose_compute, fitted_to_trunk
from train_procgen.networks.keras_module import TrunkFunction
from train_procgen.networks.network import Network
from train_procgen.networks.spec import NetworkSpec
from train_procgen.runtime.seeds import SavedStreams, random_stream
from train_procgen.runtime.stopping import Poll, never
from train_procgen.runtime.workers import WorkerGroup
from train_procgen.settings.training import TrainConfig

T = TypeVar("T")


@dataclass(frozen=True)
class Worker:
    config: TrainConfig
    policy: Policy
    group: WorkerGroup
    streams: SavedStreams
    poll: Poll  # long work calls this, so that a signal can interrupt it
    stopwatch: Stopwatch = field(default_factory=Stopwatch)

    @property
    def network(self) -> Network:
        return self.policy.network

    @property
    def rng(self) -> np.random.Generator:
        """The stream of this rank's actions, dropout masks and the algorithm's minibatches."""
        return self.streams["agent"]

    @property
    def dropout(self) -> float:
        """The share of activations that this rank drops. A test worker drops none."""
        return self.config.dropout if self.group.is_learner else 0.0

    def gather(self, value: T) -> list[T]:
        """Return the values of all ranks that have this one's role. They call this together."""
        with self.group.peers.together():  # none must be left waiting for one that has stopped
            pass
        return self.group.peers.exchange(value)

    def share_weights(self) -> None:
        """Give every rank the first learner's weights. All ranks call this together."""
        world = self.group.world
        if world.size > 1:
            weights = world.from_root(self.network.get_weights)
            if not world.is_root:
                self.network.set_weights(weights)


def make_worker(
    config: TrainConfig,
    spec: NetworkSpec,
    group: WorkerGroup,
    trunk: TrunkFunction | None = None,
    *,
    poll: Poll = never,
    compute: Compute | None = None,
) -> Worker:
    """Choose this rank's hardware, unless `compute` is given, and build a network on it.

    All ranks call this together. `trunk` is the user's function, if `spec` has a custom trunk.
    """
    compute = compute or choose_compute(config, group, spec)
    rng = random_stream(config.seed, "weights")
    network = Network(spec, compute, rng, trunk, config.training_mode)
    policy = Policy(network, fitted_to_trunk(compute, config, spec, network.stages))
    streams = SavedStreams(partial(group.random_stream, config.seed))
    return Worker(config, policy, group, streams, poll)
