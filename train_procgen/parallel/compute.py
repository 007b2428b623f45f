"""Decides where and how this rank computes: device, kernel, precision, threads and micro-batch."""

from contextlib import suppress
from dataclasses import dataclass
from typing import Protocol

from train_procgen.config.network import CONVOLUTIONAL, MLP, Spaces
from train_procgen.config.training import ComputeConfig
from train_procgen.errors import UsageError
from train_procgen.kernel.library import usable_builds, why_unsupported
from train_procgen.parallel import host
from train_procgen.parallel.backend import quietly, tf
from train_procgen.parallel.workers import WorkerGroup

CPU = "/device:CPU:0"


@dataclass(frozen=True)
class Compute:
    device: str
    precision: str
    threads: int
    microbatch_size: int | None  # None: whole minibatches
    xla: bool
    kernel: str = "tensorflow"  # or "native"
    instructions: str | None = None  # which build of the native kernel

    def describe(self) -> str:
        if self.device != CPU:
            return "GPU, XLA"
        return "CPU, XLA" if self.xla else f"CPU, {self.threads} thread(s) on the first learner"


class TrunkFacts(Protocol):
    """What the choice depends on, of a network's description."""

    @property
    def trunk(self) -> str: ...
    @property
    def depths(self) -> tuple[int, ...]: ...
    @property
    def input_shape(self) -> tuple[int, ...]: ...
    @property
    def spaces(self) -> Spaces: ...


def why_not_native(config: ComputeConfig, network: TrunkFacts) -> str | None:
    """Say why the C kernel cannot run, or refuse if it was asked for. None means that it can."""
    why = None
    if network.trunk not in CONVOLUTIONAL:
        why = f"it is for impala and impoola, and the network is {network.trunk}"
    elif config.xla or config.device.startswith("gpu"):
        why = "it runs on a CPU, without --xla"
    elif config.precision == "bfloat16":
        why = "it computes in float32, and --precision is bfloat16"
    elif shape := why_unsupported(network.input_shape, network.depths):
        why = f"it cannot run this network: {shape}"
    elif not usable_builds():
        why = "it was not compiled: install a C compiler, and then this package again"
    if why and config.kernel == "native":
        raise UsageError(f"--kernel native is not allowed: {why}")
    return why


def choose_compute(config: ComputeConfig, workers: WorkerGroup, network: TrunkFacts) -> Compute:
    """All ranks call this together, so that they divide their host and agree on a precision."""
    share = host.share_host(workers)
    if not config.xla and not tf.config.threading.get_intra_op_parallelism_threads():
        # Each stream is one thread. A program that has started TensorFlow keeps its own setting.
        with suppress(RuntimeError):
            tf.config.threading.set_intra_op_parallelism_threads(1)
    device = _choose_device("cpu" if config.kernel == "native" else config.device, share.turn)
    is_native = (
        device == CPU and config.kernel != "tensorflow" and not why_not_native(config, network)
    )
    # The kernel's float32 is faster than TensorFlow's bfloat16, and that than its float32.
    gains_by_bfloat16 = device == CPU and host.has_bfloat16() and not is_native
    precision = config.precision
    if all(workers.world.exchange(gains_by_bfloat16)) and precision == "auto":
        precision = "bfloat16"
    if precision == "auto" or network.trunk == MLP:
        precision = "float32"
    xla = config.xla or device != CPU
    microbatch_size = config.microbatch_size or (
        None if xla else 64 if network.spaces.has_images else 2048
    )
    kernel = ("native", usable_builds()[0]) if is_native else ("tensorflow", None)
    return Compute(device, precision, share.threads, microbatch_size, xla, *kernel)


def _choose_device(wanted: str, turn: int) -> str:
    with quietly():
        gpus = tf.config.list_physical_devices("GPU")
    if wanted == "cpu" or (wanted == "auto" and not gpus):
        return CPU
    number = wanted.partition(":")[2]
    if len(gpus) <= int(number or 0):
        raise UsageError(
            f"--device {wanted} is not allowed: TensorFlow sees {len(gpus)} GPU(s). "
            "For CUDA, install this package with its gpu extra"
        )
    gpu = gpus[int(number) if number else turn % len(gpus)]
    with suppress(RuntimeError):  # too late if TensorFlow has started; then all stay visible
        tf.config.set_visible_devices(gpu, "GPU")
    visible = tf.config.get_visible_devices("GPU")
    if gpu not in visible:
        raise UsageError(f"--device {wanted} is not allowed: this process uses another GPU")
    # Recent GPUs would otherwise multiply "float32" with 10 bits of mantissa.
    tf.config.experimental.enable_tensor_float_32_execution(False)
    return f"/device:GPU:{visible.index(gpu)}"
