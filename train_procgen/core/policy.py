"""A network that acts: its compiled forward pass, and the choice of actions from its logits."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from copy import copy
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from train_procgen.arrays import Array, Batch
from train_procgen.core.acting_rule import RULING_OUT, SHIFT
from train_procgen.core.attributes import Attributes
from train_procgen.core.device_frames import FrameStore
from train_procgen.core.engines import BatchFunction, CompiledFunction, StreamEngine
from train_procgen.core.tracing import TrackedFunction
from train_procgen.core.xla_engine import XlaEngine
from train_procgen.errors import RunError, UsageError
from train_procgen.networks.compute import Compute
from train_procgen.networks.network import Network, Outputs
from train_procgen.networks.spec import CUSTOM
from train_procgen.runtime.backend import tf


class Hook(NamedTuple):
    """A function of the method's, and the name under which an error blames it."""

    name: str
    call: Callable[..., Any]


class Policy:
    """Training, evaluation, videos and `Model` all act through this class.

    `watched` has the attributes of the method's parts, which compiled functions may read.
    """

    def __init__(self, network: Network, compute: Compute) -> None:
        self.network, self.compute = network, compute
        self.engine = (
            XlaEngine(compute)
            if compute.xla
            else StreamEngine(compute, has_own_trunk=network.spec.trunk == CUSTOM)
        )
        self.watched: list[Attributes] = []
        self._hooks: tuple[Hook, ...] = ()
        self._variants: dict[tuple[Hook, ...], Policy] = {(): self}
        self._compiled: dict[FrameStore | None, CompiledFunction] = {}

    def with_hooks(self, hooks: Sequence[Hook]) -> Policy:
        """The same network, with logits that pass through each of `hooks` in turn."""
        if (key := tuple(hooks)) not in self._variants:
            variant = self._variants[key] = copy(self)
            variant._hooks, variant._compiled = key, {}
        return self._variants[key]

    def outputs(self, batch: Batch) -> Outputs:
        """The outputs that acting and every loss share."""
        return Outputs(self.network, batch, change_logits=partial(self._changed, batch))

    def compile(self, function: BatchFunction) -> CompiledFunction:
        """Compile a function that runs the method's code."""
        return TrackedFunction(function, self.engine.compile, self.watched, self.compute.device)

    def forward(
        self, inputs: Batch, *, pad: bool = False, store: FrameStore | None = None
    ) -> tuple[Array, Array, Array | None]:
        """Run the network for one step, and return the logits, values and next LSTM states.

        `inputs` has normalized "obs", and may have "dropout_keys" and "states". The same call
        leaves the observations in `store`.
        """
        if store not in self._compiled:
            compile = self.compile if self._hooks else self.engine.compile
            self._compiled[store] = compile(partial(self._trace, store))
        given = {name: value for name, value in inputs.items() if value is not None}
        output = self._compiled[store].concatenate(given, pad=pad)
        if not np.isfinite(output).all():
            if self._hooks:  # this raises if the network or an earlier hook is the cause
                self.with_hooks(self._hooks[:-1]).forward(inputs, pad=pad)
                name = self._hooks[-1].name
                raise RunError(f"{name} returned logits that are not finite{RULING_OUT}")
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

    def _changed(self, batch: Batch, logits: tf.Tensor) -> tf.Tensor:
        for name, call in self._hooks:
            result = call(logits)
            if not (tf.is_tensor(result) and result.shape.is_compatible_with(logits.shape)):
                found = f"shape {result.shape}" if tf.is_tensor(result) else type(result).__name__
                raise UsageError(
                    f"{name} must return a tensor of [sample, {logits.shape[1]}], not {found}"
                )
            logits = tf.ensure_shape(tf.cast(result, tf.float32), logits.shape)
        return logits + batch[SHIFT] if SHIFT in batch else logits

    def _trace(self, store: FrameStore | None, inputs: Batch) -> tf.Tensor:
        """All outputs as one tensor, so that they leave a GPU in one transfer."""
        if store:
            store.record(inputs["obs"])
        outputs = self.outputs(inputs)
        states = [outputs.states] if self.network.spec.lstm else []
        return tf.concat([*states, outputs.logits, outputs.values[:, None]], axis=1)
