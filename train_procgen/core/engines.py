"""What an engine is, and the engine for a CPU. xla_engine.py has the one for a GPU.

An engine compiles a function from a flat batch to one tensor. The compiled function cuts a batch
into micro-batches, and either concatenates or sums their results.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from functools import partial
from queue import LifoQueue
from typing import Any, Protocol

import numpy as np

from train_procgen.arrays import Array, Batch
from train_procgen.core.batch import in_32_bits, leading_shape, split
from train_procgen.networks.compute import CPU, Compute
from train_procgen.networks.spare_threads import SpareThreads
from train_procgen.runtime.backend import lean_call, tf
from train_procgen.runtime.stopping import Poll, never

BatchFunction = Callable[[Batch], "tf.Tensor"]


class CompiledFunction(Protocol):
    def concatenate(self, batch: Batch, poll: Poll = never, *, pad: bool = False) -> Array:
        """Run a function that returns one row per sample.

        Pass `pad` if the batch size varies from call to call, as XLA compiles each size anew.
        """

    def sum(self, batch: Batch, poll: Poll = never) -> Any:
        """Add up the micro-batches' results in a fixed order. The sum stays on the device."""


class StreamEngine:
    """Runs cache-sized micro-batches on one single-threaded stream per core.

    That is faster than one call that uses all cores: each stream's activations stay in its core's
    cache, and no core waits for another between layers. Threads that have no micro-batch help the
    C kernel with the others' forward passes.

    `has_own_trunk` says that the network's trunk is a user's, so that much of its work may lie
    outside the kernel.
    """

    def __init__(self, compute: Compute, *, has_own_trunk: bool) -> None:
        self._compute, self._has_own_trunk = compute, has_own_trunk
        self._pool = ThreadPoolExecutor(compute.threads, thread_name_prefix="stream")

    def compile(self, function: BatchFunction) -> CompiledFunction:
        return _StreamedFunction(function, self._compute, self._pool, self._forward_size)

    def upload(self, array: Array) -> Array:
        return array

    def _forward_size(self, count: int) -> int:
        """The size of a micro-batch, for a function of `count` samples that returns rows."""
        # A matrix product rounds by its number of rows, so the threads must not decide that number.
        # TensorFlow's kernel is too slow on small batches to keep to that.
        most = self._compute.microbatch_size or count
        if self._compute.kernel != "native":
            return min(most, math.ceil(count / self._compute.threads))
        if self._has_own_trunk:
            return min(most, max(16, count // 8))
        return math.ceil(count / math.ceil(count / most))  # as few calls as can be, of equal size


class _StreamedFunction:
    def __init__(
        self,
        function: BatchFunction,
        compute: Compute,
        pool: ThreadPoolExecutor,
        forward_size: Callable[[int], int],
    ) -> None:
        self._function, self._compute, self._pool = function, compute, pool
        self._forward_size = forward_size
        self._idle_traces: dict[tuple[Any, ...], LifoQueue[Any]] = {}  # by input signature

    def concatenate(self, batch: Batch, poll: Poll = never, *, pad: bool = False) -> Array:
        size = self._forward_size(max(1, leading_shape(batch)[0]))
        return np.concatenate(list(self._map(batch, size, poll)))

    def sum(self, batch: Batch, poll: Poll = never) -> Array:
        results = self._map(batch, self._compute.microbatch_size, poll)
        total = next(results).copy()
        with np.errstate(all="ignore"):  # the optimizer reports what is not finite
            for result in results:
                total += result
        return total

    def _map(self, batch: Batch, size: int | None, poll: Poll) -> Iterator[Array]:
        batch = in_32_bits(batch)
        idle, microbatches = self._traces_for(batch, poll), split(batch, size)
        threads_each = math.ceil(self._compute.threads / len(microbatches))

        def run(microbatch: Batch) -> Array:
            trace, threads = idle.get()
            threads.count = threads_each
            try:
                with _on_one_thread():
                    result = trace([microbatch[name] for name in batch])
                return np.asarray(memoryview(result))  # `numpy()` would copy it
            finally:
                idle.put((trace, threads))

        # Closing the iterator cancels the micro-batches that have not started.
        with closing(self._pool.map(run, microbatches)) as results:  # type: ignore[type-var]
            for result in results:
                poll()
                yield result

    def _traces_for(self, batch: Batch, poll: Poll) -> LifoQueue[Any]:
        """One trace per stream: oneDNN crashes if two threads are inside one trace at once.

        The trace that was used last is used next, so that the others need allocate no buffers.
        """
        key = tuple((name, a.dtype, a.ndim, a.shape[1:]) for name, a in batch.items())
        if key not in self._idle_traces:
            specs = [tf.TensorSpec([None, *a.shape[1:]][: a.ndim], a.dtype) for a in batch.values()]
            traces: LifoQueue[Any] = LifoQueue()
            for _ in range(self._compute.threads):
                poll()
                threads = SpareThreads(self._pool)
                with _on_one_thread(), threads.lent():
                    function = tf.function(partial(self._trace, list(batch)), autograph=False)
                    traces.put((lean_call(function.get_concrete_function(*specs)), threads))
            self._idle_traces[key] = traces
        return self._idle_traces[key]

    def _trace(self, names: list[str], *tensors: tf.Tensor) -> list[tf.Tensor]:
        result = self._function(dict(zip(names, tensors, strict=True)))
        return [result, *_terms_of_long_sums(result)]


def _terms_of_long_sums(result: tf.Tensor) -> list[tf.Tensor]:
    """The terms of each sum of three or more that leads to `result`, for a trace to return too.

    TensorFlow starts such a sum with the first term whose memory is free to reuse. That depends on
    the order of the operations, which differs from trace to trace. A returned term is never free.
    """
    terms, seen, waiting = [], set(), [result.op]
    while waiting:
        if (operation := waiting.pop()) not in seen:
            seen.add(operation)
            waiting += [tensor.op for tensor in operation.inputs]
            if operation.type == "AddN" and len(operation.inputs) > 2:
                terms += operation.inputs
    return terms


@contextmanager
def _on_one_thread() -> Iterator[None]:
    with tf.device(CPU), tf.experimental.function_executor_type("SINGLE_THREADED_EXECUTOR"):
        yield
