"""The engine for a GPU, and for `--xla`: it compiles each function of a batch with XLA."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterable
from functools import cache, reduce
from textwrap import shorten
from typing import Any

import numpy as np

from train_procgen.arrays import Array, Batch
from train_procgen.core.batch import in_32_bits, leading_shape, sequence_length, split, take
from train_procgen.core.device_frames import DeviceRows
from train_procgen.core.engines import BatchFunction, CompiledFunction
from train_procgen.networks.compute import Compute
from train_procgen.runtime.backend import lean_call, tf
from train_procgen.runtime.stopping import Poll, never

log = logging.getLogger(__name__)
_PADDED_SIZES = (16, 64, 256, 1024)  # XLA compiles each size anew, which takes seconds
_LARGEST_PACKED = 2**20  # bytes


class XlaEngine:
    """Runs XLA-compiled functions, by default on whole minibatches."""

    def __init__(self, compute: Compute) -> None:
        self._compute = compute

    def compile(self, function: BatchFunction) -> CompiledFunction:
        return _XlaFunction(function, self._compute)

    def upload(self, array: Array | DeviceRows) -> DeviceRows:
        """Copy an array to the device unless it is there. Minibatches are gathered there."""
        if isinstance(array, DeviceRows):
            return array
        with tf.device(self._compute.device):
            return DeviceRows(
                tf.identity(array), np.arange(len(array), dtype=np.int32), lambda: array
            )


class _XlaFunction:
    def __init__(self, function: BatchFunction, compute: Compute) -> None:
        self._function, self._compute = function, compute
        self._microbatch_size = compute.microbatch_size
        self._compiled: dict[tuple[Any, ...], Any] = {}  # by input signature

    def concatenate(self, batch: Batch, poll: Poll = never, *, pad: bool = False) -> Array:
        count, largest = leading_shape(batch)[0], _PADDED_SIZES[-1]
        if pad:
            step = min((size for size in _PADDED_SIZES if size >= count), default=largest)
            if count % step:
                batch = take(batch, np.arange(count + -count % step) % count)
        parts = [batch] if count <= largest else split(batch, largest)
        results = [np.asarray(memoryview(self._call(part, poll))) for part in parts]
        rows: Array = np.concatenate(results)[:count]
        return rows

    def sum(self, batch: Batch, poll: Poll = never) -> tf.Tensor:
        while True:
            try:
                results = (self._call(part, poll) for part in split(batch, self._microbatch_size))
                return reduce(lambda total, part: _in_xla(tf.add, [total, part]), results)
            # XLA's autotuner and copies to the device report a lack of memory as internal errors.
            except (tf.errors.ResourceExhaustedError, tf.errors.InternalError) as error:
                count = leading_shape(batch)[0]
                if (size := min(count, self._microbatch_size or count)) <= sequence_length(batch):
                    raise
                self._microbatch_size = -(-size // 2)
                log.warning(
                    f"the device seems to have no memory for {size} frames at once, so the run "
                    f"tries --microbatch_size {self._microbatch_size}. TensorFlow says: "
                    f"{shorten(error.message, 300)}"
                )

    def _call(self, batch: Batch, poll: Poll) -> tf.Tensor:
        poll()
        batch = in_32_bits(batch)
        arrays = {name: v.rows if isinstance(v, DeviceRows) else v for name, v in batch.items()}
        sources = {name: v.source for name, v in batch.items() if isinstance(v, DeviceRows)}
        packed = {name: array for name, array in arrays.items() if _is_packed(array)}
        values = [*sources.values(), *(arrays[name] for name in arrays if name not in packed)]
        values += [_pack(packed.values())] if packed else []
        key = (*sources, *((n, a.dtype, tuple(a.shape)) for n, a in arrays.items()))
        key += tuple((value.dtype, tuple(value.shape)) for value in values)
        with self._compute.scope():
            if key not in self._compiled:
                traced = self._trace(list(arrays), list(sources), packed, values)
                self._compiled[key] = lean_call(traced)
            return self._compiled[key](values)

    def _trace(
        self, names: list[str], gathered: list[str], packed: Batch, values: list[Any]
    ) -> Any:
        """`values` has the sources of the `gathered` entries, the unpacked entries and the pack."""

        def function(*tensors: tf.Tensor) -> tf.Tensor:
            rest = iter(tensors)
            sources = {name: next(rest) for name in gathered}
            batch = {name: next(rest) for name in names if name not in packed}
            batch |= _unpack(next(rest), packed) if packed else {}
            batch |= {name: tf.gather(source, batch[name]) for name, source in sources.items()}
            return self._function({name: batch[name] for name in names})

        specs = [tf.TensorSpec(value.shape, value.dtype) for value in values]
        return tf.function(function, autograph=False, jit_compile=True).get_concrete_function(
            *specs
        )


def tail(flat: Array | tf.Tensor, count: int) -> Array:
    """Copy the last `count` numbers of a vector to the host. This waits for its device."""
    if isinstance(flat, np.ndarray):
        return flat[len(flat) - count :].copy()
    return np.asarray(_in_xla(_suffix, [flat], len(flat) - count))


def _suffix(flat: tf.Tensor, start: int) -> tf.Tensor:
    return flat[start:]


def _in_xla(operation: Callable[..., tf.Tensor], tensors: list[Any], *constants: int) -> tf.Tensor:
    """Even one operation is compiled, as an H100 can run no others with a driver before 555."""
    specs = tuple(tf.TensorSpec(tensor.shape, tensor.dtype) for tensor in tensors)
    with tf.device(tensors[0].device):
        return _compile_operation(operation, specs, constants)(tensors)


@cache
def _compile_operation(operation: Callable[..., tf.Tensor], specs: Any, constants: Any) -> Any:
    function = tf.function(lambda *t: operation(*t, *constants), autograph=False, jit_compile=True)
    return lean_call(function.get_concrete_function(*specs))


def _is_packed(array: Any) -> bool:
    """Each upload waits for the device, so the small arrays of a batch go up as one."""
    is_small = isinstance(array, np.ndarray) and array.nbytes <= _LARGEST_PACKED
    return is_small and array.dtype in (np.float32, np.int32, np.bool_)


def _pack(arrays: Iterable[Array]) -> Array:
    words = (a.astype(np.int32) if a.dtype == bool else a.view(np.int32) for a in arrays)
    return np.concatenate([each.ravel() for each in words])


def _unpack(words: tf.Tensor, like: Batch) -> Batch:
    parts = tf.split(words, [array.size for array in like.values()])
    return {
        name: tf.reshape(part != 0 if a.dtype == bool else tf.bitcast(part, a.dtype), a.shape)
        for (name, a), part in zip(like.items(), parts, strict=True)
    }
