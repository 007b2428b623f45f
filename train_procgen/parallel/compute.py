"""Decides where and how this rank computes: device, precision, threads and micro-batch size."""

from contextlib import suppress
from dataclasses import dataclass

from train_procgen.config.training import ComputeConfig
from train_procgen.errors import UsageError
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
    winograd: bool

    def describe(self) -> str:
        if self.device != CPU:
            return "GPU, XLA"
        return "CPU, XLA" if self.xla else f"CPU, {self.threads} thread(s) on the first learner"


def choose_compute(config: ComputeConfig, workers: WorkerGroup, *, images: bool = True) -> Compute:
    """All ranks call this together, so that they divide their host and agree on a precision."""
    share = host.share_host(workers)
    if not config.xla and not tf.config.threading.get_intra_op_parallelism_threads():
        # Each stream is one thread. A program that has started TensorFlow keeps its own setting.
        with suppress(RuntimeError):
            tf.config.threading.set_intra_op_parallelism_threads(1)
    device = _choose_device(config.device, share.turn)
    everyone_has_bfloat16 = all(workers.world.exchange(device == CPU and host.has_bfloat16()))
    precision = config.precision
    if precision == "auto":
        precision = "bfloat16" if everyone_has_bfloat16 else "float32"
    xla = config.xla or device != CPU
    # Winograd trades multiplications for passes over memory, which pays where vectors are narrow.
    winograd = not xla and precision == "float32" and not host.has_avx512()
    cache_sized = None if xla else 2048 if not images else 32 if winograd else 64
    return Compute(
        device, precision, share.threads, config.microbatch_size or cache_sized, xla, winograd
    )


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
