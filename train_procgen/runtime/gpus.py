"""Chooses this rank's GPU and a micro-batch that fits on it, or says why the GPU cannot train."""

from __future__ import annotations

import math
import os
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from train_procgen.errors import RunError, UsageError
from train_procgen.runtime import cuda
from train_procgen.runtime.backend import tf
from train_procgen.runtime.host import Share
from train_procgen.silence import quietly

_CONTEXT = 0.6e9  # bytes that each rank takes for CUDA's context and kernels
_USABLE_SHARE = 0.9  # of a card's memory; the rest is lost to fragmentation
_LEAST_MICROBATCH = 32


@dataclass(frozen=True)
class Gpu:
    device: str  # TensorFlow's name for the GPU
    card: cuda.Card | None  # None if the GPU is not NVIDIA's
    ranks: int  # how many ranks share this GPU
    learners: int  # how many of those ranks are learners
    runs: int = 1  # how many such runs share it
    is_taken: bool = False  # whether it takes only one process, which is another rank

    def microbatch_size(self, minibatch: int, per_frame: float, rollout: float) -> int | None:
        """Split a minibatch into equal micro-batches that should fit, and return their size.

        Return None if the whole minibatch should fit. `per_frame` is the bytes that a gradient
        takes for each frame, and `rollout` is the bytes of the rollout on the device.
        """
        if not self.card:
            return None
        shared = _USABLE_SHARE * self.card.memory / self.runs - self.ranks * _CONTEXT
        left = shared / max(1, self.learners) - rollout
        if left < min(minibatch, _LEAST_MICROBATCH) * per_frame:
            raise UsageError(
                f"{self.card.name} has {self.card.memory / 1e9:.1f} GB, too little for "
                f"{self.runs * self.ranks} rank(s) with a rollout of {rollout / 1e9:.1f} GB for "
                "each learner: use more GPUs, fewer environments or --device cpu"
            )
        parts = math.ceil(minibatch * per_frame / left)
        return math.ceil(minibatch / parts) if parts > 1 else None


def choose_gpu(wanted: str, share: Share) -> Gpu | str:
    """Return the GPU for `--device wanted`, or the reason for none. Hide the other GPUs."""
    with nullcontext() if cuda.may_have_gpus() else quietly():
        listed = tf.config.list_physical_devices("GPU")
    if not listed:
        return cuda.why_none_is_listed()
    if number := wanted.partition(":")[2]:
        if len(listed) <= int(number):
            return f"TensorFlow sees {len(listed)} GPU(s), which are numbered from 0"
        listed = [listed[int(number)]]
    compiled_for = tf.sysconfig.get_build_info().get("cuda_compute_capabilities", ())
    faults = {g: (card := _card(g)) and cuda.why_unusable(card, compiled_for) for g in listed}
    if not (usable := [gpu for gpu in listed if not faults[gpu]]):
        return str(faults[listed[0]])
    turn = share.turn % len(usable)
    with suppress(RuntimeError):  # too late if TensorFlow has started; then all stay visible
        tf.config.set_visible_devices(usable[turn], "GPU")
    visible = tf.config.get_visible_devices("GPU")
    if usable[turn] not in visible:
        return "this process has already chosen another device"
    ranks, learners = (len(range(turn, n, len(usable))) for n in (share.ranks, share.learners))
    device, card = f"/device:GPU:{visible.index(usable[turn])}", _card(usable[turn])
    if card and card.is_exclusive:
        return Gpu(device, card, 1, 1, is_taken=share.turn >= len(usable))
    return Gpu(device, card, ranks, learners, int(os.environ.get(cuda.RUNS_PER_GPU, 1)))


def try_convolution(device: str) -> None:
    """Compile and run a small convolution with its gradients, as training will."""

    def gradients(images: tf.Tensor, kernel: tf.Tensor, bias: tf.Tensor) -> tf.Tensor:
        with tf.GradientTape() as tape:
            tape.watch([images, kernel])
            features = tf.nn.relu(tf.nn.conv2d(images, kernel, 1, "VALID") + bias)
            total = tf.reduce_sum(features)
        return tf.stack([total, *map(tf.reduce_sum, tape.gradient(total, [images, kernel]))])

    ones = [np.ones(shape, np.float32) for shape in ((2, 4, 4, 16), (3, 3, 16, 16), (16,))]
    with tf.device(device):
        found = tf.function(gradients, autograph=False, jit_compile=True)(*ones).numpy()
    outputs, terms = 2 * 2 * 2 * 16, 3 * 3 * 16
    if not np.allclose(found, [outputs * (terms + 1), outputs * terms, outputs * terms], 1e-3):
        raise RunError("the GPU computes a convolution wrongly. Use --device cpu")


@contextmanager
def explaining_failures(device: str) -> Iterator[None]:
    """Add the likely causes and their cures to TensorFlow's message of a failure on a GPU."""
    try:
        yield
    except tf.errors.OpError as error:
        others = (tf.errors.InvalidArgumentError, tf.errors.ResourceExhaustedError)
        if isinstance(error, others) or not (card := card_of(device)):
            raise
        causes = [
            *cuda.suspected_faults(card),
            "the GPU may be out of memory: see nvidia-smi, or use a smaller --microbatch_size",
        ]
        raise RunError(
            f"TensorFlow failed on {card.name}, and says: {error.message.strip()}\n"
            + "".join(f"- {cause}\n" for cause in causes)
            + "To train without the GPU, use --device cpu"
        ) from error


def card_of(device: str) -> cuda.Card | None:
    """NVIDIA's card behind TensorFlow's `device`, if there is one."""
    if not device.startswith("/device:GPU:"):
        return None
    return _card(tf.config.get_visible_devices("GPU")[int(device.rpartition(":")[2])])


def _card(gpu: Any) -> cuda.Card | None:
    return dict(enumerate(cuda.cards())).get(int(gpu.name.rpartition(":")[2]))


def name_of_gpu(device: str) -> str:
    gpu = tf.config.get_visible_devices("GPU")[int(device.rpartition(":")[2])]
    name = tf.config.experimental.get_device_details(gpu).get("device_name", "unnamed")
    return f"GPU {gpu.name.rpartition(':')[2]} ({name})"


def hide_gpus() -> None:
    """Hide all GPUs. TensorFlow opens a context on each visible GPU, even to compute on a CPU."""
    with suppress(RuntimeError), quietly():  # too late if TensorFlow has started
        tf.config.set_visible_devices([], "GPU")
