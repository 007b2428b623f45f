"""Two ways to run the network's passes: streams on a CPU, and XLA on a GPU."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, Protocol

import numpy as np

from train_procgen.arrays import Array
from train_procgen.config.training import PPOConfig
from train_procgen.networks.dropout import KEY_SIZE
from train_procgen.networks.policy import Policy
from train_procgen.parallel.backend import tf
from train_procgen.parallel.compute import Compute
from train_procgen.parallel.streams import StreamedFunction
from train_procgen.ppo2.losses import Targets, ppo_loss

Poll = Callable[[], None]


class Engine(Protocol):
    def forward(self, frames: Array, dropout_keys: Array | None) -> Array:
        """The policy's output."""

    def expect_rollout(self) -> None:
        """The frames of the next `forward` calls are about to be trained on."""

    def stage(self, frames: Array) -> Any:
        """Put a batch, flattened game by game, where `gradient` reads it."""

    def gradient(
        self, staged: Any, rows: Array, targets: Targets, cliprange: float, poll: Poll
    ) -> Any:
        """One flat buffer for the minibatch `staged[rows]`: its gradient, then its five stats."""


def gradient_part(
    policy: Policy,
    config: PPOConfig,
    frames: tf.Tensor,
    targets: Targets,
    cliprange: tf.Tensor,
    minibatch_size: tf.Tensor,
) -> tf.Tensor:
    """A micro-batch's part of the flat buffer. The parts sum to the minibatch's buffer."""
    variables = list(policy.trainable.values())
    with tf.GradientTape() as tape:
        output = policy(frames, targets.dropout_keys)
        losses, stats = ppo_loss(output[:, :-1], output[:, -1], targets, cliprange, config)
        loss = tf.reduce_sum(losses) / minibatch_size
    gradients = tape.gradient(loss, variables, unconnected_gradients="zero")
    flat = [tf.reshape(gradient, [-1]) for gradient in gradients]
    return tf.concat([*flat, tf.reduce_sum(stats, axis=1) / minibatch_size], 0)


def _slices(count: int, size: int | None) -> list[slice]:
    size = size or count
    return [slice(start, start + size) for start in range(0, count, size)]


def _scalars(*values: float) -> list[Array]:
    return [np.array(value, np.float32) for value in values]


class StreamEngine:
    """Cache-sized micro-batches on one stream per core.

    Their parts are added in a fixed order, so the number of threads does not change the sum.
    """

    def __init__(self, policy: Policy, config: PPOConfig, compute: Compute) -> None:
        self._policy, self._config, self._compute = policy, config, compute
        self._pool = ThreadPoolExecutor(compute.threads, thread_name_prefix="stream")
        self._compiled: dict[tuple[str, bool], StreamedFunction] = {}

    def forward(self, frames: Array, dropout_keys: Array | None) -> Array:
        per_stream = -(-len(frames) // self._compute.threads)
        parts = _slices(len(frames), min(per_stream, self._compute.microbatch_size or per_stream))
        outputs = self._function("forward", dropout_keys is not None).map(
            lambda part: (frames[part], None if dropout_keys is None else dropout_keys[part]), parts
        )
        return np.concatenate(list(outputs))

    def expect_rollout(self) -> None:
        pass

    def stage(self, frames: Array) -> Array:
        return frames

    def gradient(
        self, staged: Array, rows: Array, targets: Targets, cliprange: float, poll: Poll
    ) -> Array:
        scalars = _scalars(cliprange, len(rows))
        parts = self._function("gradient", targets.dropout_keys is not None).map(
            lambda part: (staged[rows[part]], targets.take(part), *scalars),
            _slices(len(rows), self._compute.microbatch_size),
        )
        total = next(parts)
        try:
            for part in parts:
                with np.errstate(all="ignore"):  # the optimiser reports what is not finite
                    total += part
                poll()
        finally:
            del parts  # cancels the micro-batches that have not started
        return total

    def _function(self, name: str, dropout: bool) -> StreamedFunction:
        if (name, dropout) not in self._compiled:
            frames = tf.TensorSpec([None, *self._policy.spec.frame_shape], tf.uint8)
            keys = tf.TensorSpec([None, KEY_SIZE], tf.int32) if dropout else None
            column, scalar = tf.TensorSpec([None]), tf.TensorSpec([])
            targets = Targets(tf.TensorSpec([None], tf.int32), column, column, column, column, keys)
            function: Callable[..., tf.Tensor] = self._policy.__call__
            signature: tuple[Any, ...] = (frames, keys)
            if name == "gradient":
                function = partial(gradient_part, self._policy, self._config)
                signature = (frames, targets, scalar, scalar)
            self._compiled[name, dropout] = StreamedFunction(
                function, signature, self._pool, self._compute.threads
            )
        return self._compiled[name, dropout]


class XlaEngine:
    """XLA-compiled passes. Frames go to the device once, as uint8, and gradients stay there."""

    def __init__(self, policy: Policy, config: PPOConfig, compute: Compute) -> None:
        self._compute = compute
        self._rollout: list[tf.Tensor] | None = None

        def gradient(staged: tf.Tensor, rows: tf.Tensor, *rest: Any) -> tf.Tensor:
            return gradient_part(policy, config, tf.gather(staged, rows), *rest)

        compiled = partial(tf.function, autograph=False, jit_compile=True, reduce_retracing=True)
        self._forward = compiled(policy.__call__)
        self._gradient = compiled(gradient)

    def forward(self, frames: Array, dropout_keys: Array | None) -> Array:
        count = len(frames)
        # XLA compiles once per batch size, and an evaluation's batch shrinks one by one.
        size = count if self._rollout is not None else 1 << (count - 1).bit_length()
        if size > count:
            rows = np.arange(size) % count
            frames, dropout_keys = (
                frames[rows],
                None if dropout_keys is None else dropout_keys[rows],
            )
        with tf.device(self._compute.device):
            placed = tf.identity(frames)
            output: Array = self._forward(placed, dropout_keys).numpy()
        if self._rollout is not None:
            self._rollout.append(placed)
        return output[:count]

    def expect_rollout(self) -> None:
        self._rollout = []

    def stage(self, frames: Array) -> tf.Tensor:
        steps, self._rollout = self._rollout, None
        with tf.device(self._compute.device):
            if not steps:
                return tf.identity(frames)
            trained_on = steps[: len(frames) // len(steps[0])]  # the last was only valued
            return tf.reshape(tf.stack(trained_on, axis=1), frames.shape)

    def gradient(
        self, staged: tf.Tensor, rows: Array, targets: Targets, cliprange: float, poll: Poll
    ) -> tf.Tensor:
        scalars, total = _scalars(cliprange, len(rows)), None
        with tf.device(self._compute.device):
            for part in _slices(len(rows), self._compute.microbatch_size):
                poll()
                flat = self._gradient(staged, rows[part], targets.take(part), *scalars)
                total = flat if total is None else total + flat
        return total
