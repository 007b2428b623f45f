"""Lists the GPUs through NVIDIA's driver, and helps TensorFlow find the gpu extra's libraries.

Nothing here loads TensorFlow or opens a context on a GPU.
"""

import ctypes
import glob
import os
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

# TensorFlow lists no GPU unless all of these load.
_LIBRARIES = (
    *("libcudart.so.12", "libcublas.so.12", "libcublasLt.so.12", "libcufft.so.11"),
    *("libcusolver.so.11", "libcusparse.so.12", "libcudnn.so.9"),
)
_CAPABILITY_MAJOR, _CAPABILITY_MINOR = 75, 76  # the numbers of these attributes in cuda.h
_OLDEST_DRIVER = 12_000  # CUDA 12.0
_CUDNN_WITHOUT_OLD_CARDS = 91_100  # from 9.11 on, cuDNN needs compute capability 7.5


class Card(NamedTuple):
    name: str
    capability: tuple[int, int]
    memory: int  # in bytes


@cache
def _library(name: str) -> ctypes.CDLL | None:
    with suppress(OSError):
        return ctypes.CDLL(name)
    return None


def _driver() -> ctypes.CDLL | None:
    return _library("libcuda.so.1")


def has_driver() -> bool:
    return bool(glob.glob("/dev/nvidia*") or _driver())


def is_switched_off() -> bool:
    return os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")


@cache
def prepare() -> None:
    """Work around two bugs in how TensorFlow 2.21 finds the gpu extra, before TensorFlow starts.

    TensorFlow's search path lacks cuSOLVER's folder, so it would list no GPU. TensorFlow also
    prefers the system's `ptxas` to the extra's, but CUDA 13's cannot compile for older GPUs.
    """
    if is_switched_off() or not has_driver() or not (wheels := find_spec("nvidia")):
        return
    for folder in map(Path, wheels.submodule_search_locations or ()):
        _library(str(folder / "cusolver" / "lib" / "libcusolver.so.11"))
        flags, compiler = os.environ.get("XLA_FLAGS", ""), folder / "cuda_nvcc"
        if (compiler / "bin" / "ptxas").exists() and "xla_gpu_cuda_data_dir" not in flags:
            os.environ["XLA_FLAGS"] = f'{flags} --xla_gpu_cuda_data_dir="{compiler}"'.strip()


@cache
def cards() -> list[Card]:
    """The GPUs that the driver shows to this process, in TensorFlow's order."""
    driver, count = _driver(), ctypes.c_int()
    if not driver or driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count)):
        return []
    found = []
    for number in range(count.value):
        device, major, minor = ctypes.c_int(), ctypes.c_int(), ctypes.c_int()
        name, memory = ctypes.create_string_buffer(256), ctypes.c_size_t()
        driver.cuDeviceGet(ctypes.byref(device), number)
        driver.cuDeviceGetName(name, len(name), device)
        driver.cuDeviceGetAttribute(ctypes.byref(major), _CAPABILITY_MAJOR, device)
        driver.cuDeviceGetAttribute(ctypes.byref(minor), _CAPABILITY_MINOR, device)
        driver.cuDeviceTotalMem_v2(ctypes.byref(memory), device)
        found.append(Card(name.value.decode(), (major.value, minor.value), memory.value))
    return found


def why_none_is_listed() -> str:
    """Explain why TensorFlow found no GPU. Call this after TensorFlow has looked for GPUs."""
    if is_switched_off():
        return "CUDA_VISIBLE_DEVICES hides all GPUs"
    if not (driver := _driver()):
        return "the driver's libcuda.so.1 does not load. A container must be given the host's GPUs"
    if code := driver.cuInit(0):
        name = ctypes.c_char_p()
        driver.cuGetErrorName(code, ctypes.byref(name))
        return f"the driver does not start ({(name.value or b'').decode() or code}): see nvidia-smi"
    if not cards():
        return "the driver shows no GPU to this process. Under Slurm, ask for one with --gpus"
    if missing := [name for name in _LIBRARIES if not _library(name)]:
        return (
            f"TensorFlow cannot load {', '.join(missing)}. Install the gpu extra, with "
            'pip install ".[gpu]"'
        )
    return (
        "TensorFlow does not list the GPU. If your program starts TensorFlow, import from "
        "train_procgen first"
    )


def why_unusable(card: Card, compiled_for: Sequence[str]) -> str | None:
    """Explain why TensorFlow cannot use `card`, or return None if it can.

    `compiled_for` lists the architectures of TensorFlow's wheel, such as "sm_60" or "compute_90".
    """
    version = ctypes.c_int()
    if (driver := _driver()) and not driver.cuDriverGetVersion(ctypes.byref(version)):  # noqa: SIM102
        if version.value < _OLDEST_DRIVER:
            return (
                f"the driver is for CUDA {version.value // 1000}.{version.value % 1000 // 10}, "
                "and TensorFlow needs one for CUDA 12"
            )
    has = f"{card.name} has compute capability {card.capability[0]}.{card.capability[1]}"
    oldest = min((divmod(int(name.partition("_")[2]), 10) for name in compiled_for), default=(0, 0))
    if card.capability < oldest:
        return f"{has}, and TensorFlow needs {oldest[0]}.{oldest[1]}"
    cudnn = _library("libcudnn.so.9")
    if card.capability < (7, 5) and cudnn and cudnn.cudnnGetVersion() >= _CUDNN_WITHOUT_OLD_CARDS:
        return (
            f"{has}, and the installed cuDNN needs 7.5. Install an older cuDNN, with "
            'pip install "nvidia-cudnn-cu12<9.11"'
        )
    return None
