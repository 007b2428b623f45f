"""Chooses this rank's GPU and a micro-batch that fits on it, or says why there is no GPU."""

import math
from contextlib import suppress
from dataclasses import dataclass

from train_procgen.errors import UsageError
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

    def microbatch_size(self, minibatch: int, per_frame: float, rollout: float) -> int | None:
        """Split a minibatch into equal micro-batches that should fit, and return their size.

        Return None if the whole minibatch should fit. `per_frame` is the bytes that a gradient
        takes for each frame, and `rollout` is the bytes of the rollout on the device.
        """
        if not self.card:
            return None
        shared = _USABLE_SHARE * self.card.memory - self.ranks * _CONTEXT
        left = shared / max(1, self.learners) - rollout
        if left < min(minibatch, _LEAST_MICROBATCH) * per_frame:
            raise UsageError(
                f"{self.card.name} has {self.card.memory / 1e9:.1f} GB, too little for "
                f"{self.ranks} rank(s) with a rollout of {rollout / 1e9:.1f} GB for each learner: "
                "use more GPUs, fewer environments or --device cpu"
            )
        parts = math.ceil(minibatch * per_frame / left)
        return math.ceil(minibatch / parts) if parts > 1 else None


def choose_gpu(wanted: str, share: Share) -> Gpu | str:
    """Return the GPU for `--device wanted`, or the reason for none. Hide the other GPUs."""
    with quietly():
        listed = tf.config.list_physical_devices("GPU")
    if not listed:
        return cuda.why_none_is_listed()
    cards = dict(enumerate(cuda.cards()))
    card_of = {gpu: cards.get(int(gpu.name.rpartition(":")[2])) for gpu in listed}
    if number := wanted.partition(":")[2]:
        if len(listed) <= int(number):
            return f"TensorFlow sees {len(listed)} GPU(s), which are numbered from 0"
        listed = [listed[int(number)]]
    compiled_for = tf.sysconfig.get_build_info().get("cuda_compute_capabilities", ())
    faults = {g: (card := card_of[g]) and cuda.why_unusable(card, compiled_for) for g in listed}
    if not (usable := [gpu for gpu in listed if not faults[gpu]]):
        return str(faults[listed[0]])
    turn = share.turn % len(usable)
    with suppress(RuntimeError):  # too late if TensorFlow has started; then all stay visible
        tf.config.set_visible_devices(usable[turn], "GPU")
    visible = tf.config.get_visible_devices("GPU")
    if usable[turn] not in visible:
        return "this process has already chosen another device"
    ranks, learners = (len(range(turn, n, len(usable))) for n in (share.ranks, share.learners))
    return Gpu(f"/device:GPU:{visible.index(usable[turn])}", card_of[usable[turn]], ranks, learners)


def name_of_gpu(device: str) -> str:
    gpu = tf.config.get_visible_devices("GPU")[int(device.rpartition(":")[2])]
    name = tf.config.experimental.get_device_details(gpu).get("device_name", "unnamed")
    return f"GPU {gpu.name.rpartition(':')[2]} ({name})"


def hide_gpus() -> None:
    """Hide all GPUs. TensorFlow opens a context on each visible GPU, even to compute on a CPU."""
    with suppress(RuntimeError), quietly():  # too late if TensorFlow has started
        tf.config.set_visible_devices([], "GPU")
