"""A network that acts: its compiled forward pass, and the choice of actions from its logits."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

import numpy as np

from train_procgen.arrays import Array, Batch
from train_procgen.core.device_frames import FrameStore
from train_procgen.core.engines import CompiledFunction, StreamEngine, XlaEngine
from train_procgen.errors import RunError
from train_procgen.networks.compute import Compute
from train_procgen.networks.network import Network
from train_procgen.runtime.backend import tf


class Policy:
    """Training, evaluation, videos and `Model` all act through this class."""

    def __init__(self, network: Network, compute: Compute) -> None:
        self.network, self.compute = network, compute
        self.engine = XlaEngine(compute) if compute.xla else StreamEngine(compute)
        self._compiled: dict[FrameStore | None, CompiledFunction] = {}

    def forward(
        self, inputs: Batch, *, pad: bool = False, store: FrameStore | None = None
    ) -> tuple[Array, Array, Array | None]:
        """Run the network for one step, and return the logits, values and next LSTM states.

        `inputs` has normalized "obs", and may have "dropout_keys" and "states". The same call
        leaves the observations in `store`.
        """
        if store not in self._compiled:
            self._compiled[store] = self.engine.compile(partial(_trace, self.network, store))
        given = {name: value for name, value in inputs.items() if value is not None}
        output = self._compiled[store].concatenate(given, pad=pad)
        if not np.isfinite(output).all():
            raise RunError(
                "the network's output is not finite. Either the observations are not, or the "
                "weights have diverged: the learning rate may be too high"
            )
        size = 2 * self.network.spec.lstm
        return output[:, size:-1], output[:, -1].copy(), output[:, :size].copy() if size else None

    def choose(
        self, logits: Array, rngs: Sequence[np.random.Generator] | None
    ) -> tuple[Array, Array]:
        """Return an action for each row of `logits`, and its negative log-probability.

        `rngs` is one random stream for all rows, or one for each. Without any, the actions are
        the most likely ones.
        """
        distribution = self.network.distribution
        if rngs is None:
            actions = distribution.mode(logits)
            return actions, distribution.neglogp(logits, actions)
        shares = zip(np.split(logits, len(rngs)), rngs, strict=True)
        noise = np.concatenate([distribution.draw_noise(rows, rng) for rows, rng in shares])
        return distribution.sample(logits, noise)


def _trace(network: Network, store: FrameStore | None, inputs: Batch) -> tf.Tensor:
    """All outputs as one tensor, so that they leave a GPU in one transfer."""
    if store:
        store.record(inputs["obs"])
    outputs = network(inputs)
    states = [outputs.states] if network.spec.lstm else []
    return tf.concat([*states, outputs.logits, outputs.values[:, None]], axis=1)
