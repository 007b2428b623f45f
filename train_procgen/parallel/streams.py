"""Runs a compiled function on many small inputs at once, one single-threaded stream per core.

That beats one call that uses all cores: each stream's activations stay in its core's cache, and
no core waits for another between layers.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from queue import SimpleQueue
from typing import Any, TypeVar

from train_procgen.arrays import Array
from train_procgen.parallel.backend import tf
from train_procgen.parallel.compute import CPU

T = TypeVar("T")
_ONE_THREAD = "SINGLE_THREADED_EXECUTOR"  # a whole call stays on one thread, and so in one cache


class StreamedFunction:
    """`function`, compiled for the streams of `pool`. It must return one tensor."""

    def __init__(
        self,
        function: Callable[..., tf.Tensor],
        signature: Sequence[Any],
        pool: ThreadPoolExecutor,
        streams: int,
    ) -> None:
        self._pool = pool
        # oneDNN's fused convolution crashes if two threads are in one traced function at once,
        # so every stream gets a trace of its own.
        self._idle: SimpleQueue[Any] = SimpleQueue()
        with tf.device(CPU), tf.experimental.function_executor_type(_ONE_THREAD):
            for _ in range(streams):
                traced = tf.function(function, autograph=False).get_concrete_function(*signature)
                self._idle.put(traced)

    def map(self, arguments: Callable[[T], Sequence[Any]], tasks: Iterable[T]) -> Iterator[Array]:
        """Yield the results in the order of `tasks`. `arguments` runs on the streams too."""

        def run(task: T) -> Array:
            traced = self._idle.get()
            try:
                with tf.device(CPU), tf.experimental.function_executor_type(_ONE_THREAD):
                    result: Array = traced(*arguments(task)).numpy()
                return result
            finally:
                self._idle.put(traced)

        return self._pool.map(run, tasks)
