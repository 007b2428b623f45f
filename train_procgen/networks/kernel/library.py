"""Finds and loads the builds of the kernel. setup.py makes one for each instruction set."""

import ctypes
from collections.abc import Sequence
from functools import cache
from importlib.util import find_spec

from train_procgen.errors import UsageError
from train_procgen.runtime.host import cpu_has

BLOCK, TILE = 16, 4  # as in images.h
# The CPU features that each build needs, fastest build first.
_BUILDS = {"avx512": ("AVX512F", "AVX512DQ"), "avx2": ("AVX2", "FMA3"), "portable": ()}
_pointer = ctypes.c_void_p


class StageArguments(ctypes.Structure):
    """The struct `Stage` of stage.c."""

    _fields_ = (
        *((name, ctypes.c_int) for name in ("frames", "height", "width", "channels")),
        *((name, ctypes.c_int) for name in ("input_kind", "fold", "depth")),
        *((name, _pointer) for name in ("input", "weights", "dropout_keys")),
        ("dropout_labels", _pointer * 2),
        ("saved", _pointer),
        ("keeps_saved", ctypes.c_int),
        ("scratch", _pointer),
        ("has_plain_output", ctypes.c_int),
    )


def usable_builds() -> list[str]:
    """The builds that are installed and that this CPU can run, fastest first."""
    runnable = (name for name, needs in _BUILDS.items() if all(map(cpu_has, needs)))
    return [name for name in runnable if path_of(name)]


def path_of(build: str) -> str | None:
    spec = find_spec(f"{__package__}._{build}")
    return spec.origin if spec else None


@cache
def load(path: str) -> ctypes.CDLL:
    library, stage = ctypes.CDLL(path), ctypes.POINTER(StageArguments)
    size = (
        hasattr(library, "size_of_stage") and ctypes.c_long.in_dll(library, "size_of_stage").value
    )
    if size != ctypes.sizeof(StageArguments):
        raise UsageError(f"{path} was compiled from other sources: install this package again")
    for name, pointers, result in (
        ("scratch_size", 0, ctypes.c_long),
        ("saved_size", 0, ctypes.c_long),
        ("stage_forward", 1, None),
        ("stage_backward", 3, None),
    ):
        function = getattr(library, name)
        function.argtypes, function.restype = [stage, *[_pointer] * pointers], result
    return library


def why_unsupported(input_shape: Sequence[int], depths: Sequence[int], fold: int = 1) -> str | None:
    """Say why the kernel cannot run a trunk of this shape, or return None if it can."""
    if any(depth % BLOCK for depth in depths):
        return f"the depths are not all multiples of {BLOCK}"
    if any(side % (multiple := fold * TILE << len(depths)) for side in input_shape[:2]):
        return f"the frames' height and width are not both multiples of {multiple}"
    return None
