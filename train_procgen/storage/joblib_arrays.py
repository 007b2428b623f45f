"""Reads a joblib file of arrays and plain containers without running anything from it.

joblib's own loader cannot be made to do that: it runs whatever the pickle names, and hands arrays
of objects to a second, unrestricted unpickler. Here the pickle gets inert stand-ins for the few
names that arrays need, and never sees NumPy.
"""

import io
import math
import pickle
import re
import struct
from typing import Any

import numpy as np

from train_procgen.arrays import Array
from train_procgen.errors import UsageError


class _DType:
    def __init__(self, code: str, *_: Any) -> None:
        self.code, self.order = code, "="

    def real(self) -> np.dtype[Any]:
        if not re.fullmatch(r"[<>=|][fiub][1248]", f"{self.order}{self.code}"):
            raise UsageError(
                f"it holds an array of type {self.code}, and only numbers are admitted. "
                "Nothing in it was run"
            )
        return np.dtype(f"{self.order}{self.code}")


class _ArrayHeader:
    """What joblib pickles in an array's place. The array's bytes follow it in the file."""

    shape: tuple[int, ...]
    order: str
    dtype: _DType

    def read(self, file: io.BytesIO) -> Array:
        if vars(self).get("numpy_array_alignment_bytes") is not None:
            file.read(file.read(1)[0])
        dtype = self.dtype.real()
        size, left = math.prod(map(int, self.shape)) * dtype.itemsize, _bytes_left(file)
        if not 0 <= size <= left:
            raise UsageError(
                f"it is cut off or damaged: an array of shape {self.shape} needs {size:,} bytes, "
                f"and {left:,} are left"
            )
        flat = np.frombuffer(file.read(size), dtype)
        return flat.reshape(self.shape, order="F" if self.order == "F" else "C")


def _scalar(dtype: _DType, data: bytes) -> Any:
    return np.frombuffer(data, dtype.real())[0]


def _bytes_left(file: io.BytesIO) -> int:
    with file.getbuffer() as whole:
        return whole.nbytes - file.tell()


_STAND_INS: dict[str, Any] = {
    "joblib.numpy_pickle.NumpyArrayWrapper": _ArrayHeader,
    "numpy.dtype": _DType,
    "numpy.ndarray": None,
    "numpy.core.multiarray.scalar": _scalar,
    "numpy._core.multiarray.scalar": _scalar,
    "collections.OrderedDict": lambda: {},
}


class _Unpickler(pickle._Unpickler):  # the pure-Python one, whose opcodes can be replaced
    stack: list[Any]

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self._file = file

    def find_class(self, module: str, name: str) -> Any:
        if f"{module}.{name}" not in _STAND_INS:
            raise UsageError(
                f"loading it would run code ({module}.{name}), and only joblib's arrays and plain "
                "containers are admitted. Nothing in it was run"
            )
        return _STAND_INS[f"{module}.{name}"]

    def _build(self) -> None:
        state, target = self.stack.pop(), self.stack[-1]
        if isinstance(target, _ArrayHeader):
            vars(target).update(state)
            self.stack[-1] = target.read(self._file)
        elif isinstance(target, _DType):
            target.order = state[1]
        else:
            raise pickle.UnpicklingError(f"a state for {type(target).__name__}")

    dispatch = {**pickle._Unpickler.dispatch, pickle.BUILD[0]: _build}  # type: ignore[dict-item]  # noqa: RUF012
    del dispatch[pickle.BYTEARRAY8[0]]  # it allocates whatever size the file claims


def read_joblib(content: bytes) -> Any:
    malformed = (EOFError, pickle.UnpicklingError, struct.error, LookupError, TypeError)
    try:
        return _Unpickler(io.BytesIO(content)).load()
    except UsageError:
        raise
    except (*malformed, AttributeError, ValueError, OverflowError) as error:
        raise UsageError(f"it is a pickle that is cut off or damaged ({error!r})") from None
