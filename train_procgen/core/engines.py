"""What an engine is, and the engine for a CPU. xla_engine.py has the one for a GPU.

An engine compiles a function from a flat batch to one tensor. The compiled function cuts a batch
into micro-batches, and either concatenates or sums their results.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from functools import partial
from queue import SimpleQueue
from typing import Any, Protocol

import numpy as np

from train_procgen.arrays import Array, Batch
from train_procgen.core.batch import in_32_bits, leading_shape, split
from train_procgen.networks.compute import CPU, Compute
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
    cache, and no core waits for another between layers.
    """

    def __init__(self, compute: Compute) -> None:
        self._compute = compute
        self._pool = ThreadPoolExecutor(compute.threads, thread_name_prefix="stream")

    def compile(self, function: BatchFunction) -> CompiledFunction:
        return _StreamedFunction(function, self._compute, self._pool)

    def upload(self, array: Array) -> Array:
        return array


class _StreamedFunction:
    def __init__(self, function: BatchFunction, compute: Compute, pool: ThreadPoolExecutor):
        self._function, self._compute, self._pool = function, compute, pool
        self._idle_traces: dict[tuple[Any, ...], SimpleQueue[Any]] = {}  # by input signature

    def concatenate(self, batch: Batch, poll: Poll = never, *, pad: bool = False) -> Array:
        # A matrix product rounds by its number of rows, so the threads must not decide that number.
        # TensorFlow's kernel is too slow on small batches to keep to that.
        is_native, count = self._compute.kernel == "native", leading_shape(batch)[0]
        per_stream = max(16, count // 8) if is_native else -(-count // self._compute.threads)
        size = min(per_stream, self._compute.microbatch_size or per_stream)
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
        idle = self._traces_for(batch, poll)

        def run(microbatch: Batch) -> Array:
            trace = idle.get()
            try:
                with _on_one_thread():
                    result = trace([microbatch[name] for name in batch])
                return np.asarray(memoryview(result))  # `numpy()` would copy it
            finally:
                idle.put(trace)

        # Closing the iterator cancels the micro-batches that have not started.
        with closing(self._pool.map(run, split(batch, size))) as results:  # type: ignore[type-var]
            for result in results:
                poll()
                yield result

    def _traces_for(self, batch: Batch, poll: Poll) -> SimpleQueue[Any]:
        """One trace per stream: oneDNN crashes if two threads are inside one trace at once."""
        key = tuple((name, a.dtype, a.ndim, a.shape[1:]) for name, a in batch.items())
        if key not in self._idle_traces:
            specs = [tf.TensorSpec([None, *a.shape[1:]][: a.ndim], a.dtype) for a in batch.values()]
            traces: SimpleQueue[Any] = SimpleQueue()
            for _ in range(self._compute.threads):
                poll()
                with _on_one_thread():
                    function = tf.function(partial(self._trace, list(batch)), autograph=False)
                    traces.put(lean_call(function.get_concrete_function(*specs)))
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
