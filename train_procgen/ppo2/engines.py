"""Two ways to run the network's passes: streams on a CPU, and XLA on a GPU."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, Protocol

import numpy as np

from train_procgen.arrays import Array
from train_procgen.parallel.backend import tf
from train_procgen.parallel.compute import Compute
from train_procgen.parallel.streams import StreamedFunction
from train_procgen.ppo2.losses import Targets
from train_procgen.ppo2.objective import Objective

Poll = Callable[[], None]


class Engine(Protocol):
    def forward(
        self, frames: Array, dropout_keys: Array | None, states: Array | None = None
    ) -> Array:
        """The policy's output."""

    def expect_rollout(self) -> None:
        """The frames that `keep_last` marks from now on are about to be trained on."""

    def keep_last(self) -> None:
        """The frames of the last `forward` were a step of the rollout."""

    def stage(self, frames: Array) -> Any:
        """Put a batch, flattened game by game, where `gradient` reads it."""

    def gradient(
        self, staged: Any, rows: Array, targets: Targets, cliprange: float, poll: Poll
    ) -> Any:
        """One flat buffer for the minibatch `staged[rows]`: its gradient, then its stats."""


def _slices(count: int, size: int | None, multiple: int = 1) -> list[slice]:
    size = max(1, (size or count) // multiple) * multiple
    return [slice(start, start + size) for start in range(0, count, size)]


def _rows_of(columns: Sequence[Array | None], rows: Array | slice) -> list[Array | None]:
    return [None if column is None else column[rows] for column in columns]


def _scalars(*values: float) -> list[Array]:
    return [np.array(value, np.float32) for value in values]


def _any_length(array: Array | None) -> tf.TensorSpec | None:
    if array is None:
        return None
    return tf.TensorSpec([None, *array.shape[1:]][: array.ndim], array.dtype)


class StreamEngine:
    """Cache-sized micro-batches on one stream per core.

    Their parts are added in a fixed order, so the number of threads does not change the sum.
    """

    def __init__(self, objective: Objective, compute: Compute) -> None:
        self._objective, self._compute = objective, compute
        self._pool = ThreadPoolExecutor(compute.threads, thread_name_prefix="stream")
        self._compiled: dict[tuple[Any, ...], StreamedFunction] = {}

    def forward(
        self, frames: Array, dropout_keys: Array | None, states: Array | None = None
    ) -> Array:
        columns, per_stream = (
            (frames, dropout_keys, states),
            -(-len(frames) // self._compute.threads),
        )
        parts = _slices(len(frames), min(per_stream, self._compute.microbatch_size or per_stream))
        function = self._streamed(self._objective.policy.__call__, columns)
        return np.concatenate(list(function.map(partial(_rows_of, columns), parts)))

    def expect_rollout(self) -> None:
        pass

    def keep_last(self) -> None:
        pass

    def stage(self, frames: Array) -> Array:
        return frames

    def gradient(
        self, staged: Array, rows: Array, targets: Targets, cliprange: float, poll: Poll
    ) -> Array:
        scalars = _scalars(cliprange, len(rows))
        parts = self._streamed(self._objective.gradient_part, (staged, targets, *scalars)).map(
            lambda part: (staged[rows[part]], targets.take(part), *scalars),
            _slices(len(rows), self._compute.microbatch_size, targets.sequence_length),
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

    def _streamed(
        self, function: Callable[..., tf.Tensor], like: Sequence[Any]
    ) -> StreamedFunction:
        """Compiled once for each choice of the arguments that are None."""
        key = (function.__name__, *(argument is None for argument in tf.nest.flatten(like)))
        if key not in self._compiled:
            signature = tf.nest.map_structure(_any_length, like)
            self._compiled[key] = StreamedFunction(
                function, signature, self._pool, self._compute.threads
            )
        return self._compiled[key]


class XlaEngine:
    """XLA-compiled passes. Frames go to the device once, as uint8, and gradients stay there."""

    def __init__(self, objective: Objective, compute: Compute) -> None:
        self._compute = compute
        self._rollout: list[tf.Tensor] | None = None
        self._last: tf.Tensor | None = None

        def gradient(staged: tf.Tensor, rows: tf.Tensor, *rest: Any) -> tf.Tensor:
            return objective.gradient_part(tf.gather(staged, rows), *rest)

        compiled = partial(tf.function, autograph=False, jit_compile=True, reduce_retracing=True)
        self._forward = compiled(objective.policy.__call__)
        self._gradient = compiled(gradient)

    def forward(
        self, frames: Array, dropout_keys: Array | None, states: Array | None = None
    ) -> Array:
        count, columns = len(frames), [frames, dropout_keys, states]
        # XLA compiles once per batch size, and an evaluation's batch shrinks one by one.
        size = count if self._rollout is not None else 1 << (count - 1).bit_length()
        if size > count:
            columns = _rows_of(columns, np.arange(size) % count)
        with tf.device(self._compute.device):
            self._last = tf.identity(columns[0])
            output: Array = self._forward(self._last, *columns[1:]).numpy()
        return output[:count]

    def expect_rollout(self) -> None:
        self._rollout = []

    def keep_last(self) -> None:
        if self._rollout is not None:
            self._rollout.append(self._last)

    def stage(self, frames: Array) -> tf.Tensor:
        steps, self._rollout = self._rollout, None
        with tf.device(self._compute.device):
            if not steps:
                return tf.identity(frames)
            return tf.reshape(tf.stack(steps, axis=1), frames.shape)

    def gradient(
        self, staged: tf.Tensor, rows: Array, targets: Targets, cliprange: float, poll: Poll
    ) -> tf.Tensor:
        scalars, total = _scalars(cliprange, len(rows)), None
        with tf.device(self._compute.device):
            for part in _slices(len(rows), self._compute.microbatch_size, targets.sequence_length):
                poll()
                flat = self._gradient(staged, rows[part], targets.take(part), *scalars)
                total = flat if total is None else total + flat
        return total
