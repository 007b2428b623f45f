"""Lists the GPUs through NVIDIA's driver, and helps TensorFlow find the gpu extra's libraries.

Nothing here loads TensorFlow or opens a context on a GPU.
"""

import ctypes
import glob
import os
import re
import shutil
import subprocess
from collections.abc import Iterator, Sequence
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
_ATTRIBUTES = (75, 76, 20)  # cuda.h's numbers for the capability's two parts and the compute mode
_EXCLUSIVE_PROCESS = 3
_CUDNN_FOR_OLD_CARDS = '"nvidia-cudnn-cu12==9.10.*"'  # later ones need compute capability 7.5
Version = tuple[int, int]
# A sweep sets this variable to the number of its runs that share each of this run's GPUs.
RUNS_PER_GPU = "TRAIN_PROCGEN_RUNS_PER_GPU"


class Card(NamedTuple):
    name: str
    capability: Version
    memory: int  # in bytes
    is_exclusive: bool = False  # whether only one process at a time may use it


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


def may_have_gpus() -> bool:
    return not is_switched_off() and has_driver()


@cache
def prepare() -> None:
    """Work around two bugs in how TensorFlow 2.21 finds the gpu extra, before TensorFlow starts.

    TensorFlow's search path lacks cuSOLVER's folder, so it would list no GPU. TensorFlow also
    prefers the system's `ptxas` to the extra's, but CUDA 13's cannot compile for older GPUs.
    """
    if not may_have_gpus():
        return
    for folder in _folders_of_extra():
        _library(str(folder / "cusolver" / "lib" / "libcusolver.so.11"))
    flags = os.environ.get("XLA_FLAGS", "")
    if (ptxas := _ptxas_of_extra()) and "xla_gpu_cuda_data_dir" not in flags:
        os.environ["XLA_FLAGS"] = f'{flags} --xla_gpu_cuda_data_dir="{ptxas.parents[1]}"'.strip()


def _folders_of_extra() -> list[Path]:
    wheels = find_spec("nvidia")
    return list(map(Path, (wheels and wheels.submodule_search_locations) or ()))


def _ptxas_of_extra() -> Path | None:
    return next((p for f in _folders_of_extra() for p in f.glob("cuda_nvcc/bin/ptxas")), None)


@cache
def cards() -> list[Card]:
    """The GPUs that the driver shows to this process, in TensorFlow's order."""
    driver, count = _driver(), ctypes.c_int()
    if not driver or driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count)):
        return []
    found = []
    for number in range(count.value):
        device, attributes = ctypes.c_int(), [ctypes.c_int() for _ in _ATTRIBUTES]
        name, memory = ctypes.create_string_buffer(256), ctypes.c_size_t()
        driver.cuDeviceGet(ctypes.byref(device), number)
        driver.cuDeviceGetName(name, len(name), device)
        driver.cuDeviceTotalMem_v2(ctypes.byref(memory), device)
        for attribute, value in zip(_ATTRIBUTES, attributes, strict=True):
            driver.cuDeviceGetAttribute(ctypes.byref(value), attribute, device)
        major, minor, mode = (attribute.value for attribute in attributes)
        is_exclusive = mode == _EXCLUSIVE_PROCESS
        found.append(Card(name.value.decode(), (major, minor), memory.value, is_exclusive))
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
    if (driver := _driver_version()) and driver < (12, 0):
        return f"the driver is for CUDA {_dotted(driver)}, and TensorFlow needs one for CUDA 12"
    has = f"{card.name} has compute capability {_dotted(card.capability)}"
    oldest = min((divmod(int(name.partition("_")[2]), 10) for name in compiled_for), default=(0, 0))
    if card.capability < oldest:
        return f"{has}, and TensorFlow needs {_dotted(oldest)}"
    if card.capability < (7, 5) and (cudnn := _cudnn_version()) and cudnn >= (9, 11):
        return (
            f"{has}, and the installed cuDNN needs 7.5. An older cuDNN may work: pip install "
            f"{_CUDNN_FOR_OLD_CARDS}"
        )
    # XLA would abort the process, so this cannot be left to a trial.
    if card.capability >= (10, 0) and (ptxas := _ptxas_version()) and ptxas < (12, 8):
        return (
            f"{has}, which ptxas {_dotted(ptxas)} cannot compile for. Run: "
            'pip install "nvidia-cuda-nvcc-cu12>=12.8"'
        )
    return None


def suspected_faults(card: Card) -> Iterator[str]:
    """The known causes of a failure on `card` that apply to this host, each with its cure."""
    if card.is_exclusive:
        yield (
            f"{card.name} is in exclusive-process mode, and another process may hold it: see "
            "nvidia-smi, and give each job a GPU of its own"
        )
    if (cudnn := _cudnn_version()) and cudnn < (9, 24):
        cure = 'run pip install "nvidia-cudnn-cu12>=9.24"'
        if card.capability < (7, 5):
            cure = "that one does not support this GPU, so use a newer GPU"
        yield (
            f"cuDNN {_dotted(cudnn)} may be unable to run TensorFlow's convolutions, and 9.24 is "
            f"known to: {cure}"
        )
    # The wheel has its element-wise kernels for these cards only as PTX 8.5.
    if card.capability >= (9, 0) and (driver := _driver_version()) and driver < (12, 5):
        yield (
            f"the driver is for CUDA {_dotted(driver)}, and on {card.name} Keras layers and other "
            "uncompiled TensorFlow code need one for CUDA 12.5: install driver 555 or later"
        )


def _driver_version() -> Version | None:
    version = ctypes.c_int()
    if not (driver := _driver()) or driver.cuDriverGetVersion(ctypes.byref(version)):
        return None
    return version.value // 1000, version.value % 1000 // 10


def _cudnn_version() -> Version | None:
    cudnn = _library("libcudnn.so.9")
    return divmod(cudnn.cudnnGetVersion() // 100, 100) if cudnn else None


def _ptxas_version() -> Version | None:
    if not (ptxas := _ptxas_of_extra() or shutil.which("ptxas")):
        return None
    shown = subprocess.run([ptxas, "--version"], capture_output=True, text=True).stdout
    found = re.search(r"release (\d+)\.(\d+)", shown)
    return (int(found[1]), int(found[2])) if found else None


def _dotted(version: Version) -> str:
    return f"{version[0]}.{version[1]}"
