"""`Worker`: what one rank of a run computes with, whatever its algorithm."""

import socket
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import TypeVar

import numpy as np

from train_procgen.arrays import Array
from train_procgen.core.policy import Policy
from train_procgen.core.stopwatch import Stopwatch
from train_procgen.errors import UsageError
from train_procgen.networks.compute import Compute, choose_compute, fitted_to_trunk
from train_procgen.networks.keras_module import TrunkFunction
from train_procgen.networks.network import Network
from train_procgen.networks.spec import NetworkSpec
from train_procgen.runtime.gpus import explaining_failures
from train_procgen.runtime.seeds import SavedStreams, random_stream
from train_procgen.runtime.stopping import Poll, never
from train_procgen.runtime.workers import WorkerGroup
from train_procgen.settings.spec import LEARNER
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

    @contextmanager
    def on_device(self) -> Iterator[None]:
        """The method's code runs in this block, so that what it builds is beside the network."""
        with explaining_failures(self.policy.compute.device), self.policy.compute.scope():
            yield

    def gather(self, value: T) -> list[T]:
        """Return the values of all ranks that have this one's role. They call this together."""
        with self.group.peers.together():  # none must be left waiting for one that has stopped
            pass
        return self.group.peers.exchange(value)

    def share_weights(self, *, expects_same: bool = False) -> None:
        """Give every rank the first learner's weights. All ranks call this together.

        With `expects_same`, the learners' weights may have differed only by rounding.
        """
        world = self.group.world
        if world.size > 1:
            weights = world.from_root(self.network.get_weights)
            if expects_same and self.group.roles.count(LEARNER) > 1:
                self._require_same(weights)
            if not world.is_root:
                self.network.set_weights(weights)

    def _require_same(self, weights: dict[str, Array]) -> None:
        """Another host may round very differently, so a difference there is only a warning."""
        world = self.group.world
        own = self.network.get_weights() if self.group.is_learner and not world.is_root else {}
        differing = [name for name in own if not _is_close(own[name], weights[name])]
        reports = world.exchange((socket.gethostname(), differing))
        for rank, (host, names) in enumerate(reports):
            if not names:
                continue
            message = (
                f"{names[0]} differs between the learners of ranks {world.root} and {rank}, and "
                "all get the first one's weights. If your method assigns to weights, it must "
                "assign the same values on every learner, such as self.gather(values)[0]"
            )
            if host == reports[world.root][0]:
                raise UsageError(message)
            if world.is_root:
                warnings.warn(message, stacklevel=1)


def _is_close(first: Array, second: Array) -> bool:
    return np.array_equal(first, second) or np.allclose(first, second, 1e-4, 1e-6, equal_nan=True)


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
    with explaining_failures(compute.device):
        network = Network(spec, compute, rng, trunk, config.training_mode)
    policy = Policy(network, fitted_to_trunk(compute, config, spec, network.stages))
    streams = SavedStreams(partial(group.random_stream, config.seed))
    return Worker(config, policy, group, streams, poll)
