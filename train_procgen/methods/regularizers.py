"""The add-on behind `--regularizer`. The built-in regularizers are functions like a user's."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from train_procgen.arrays import Batch
from train_procgen.core.losses import Terms, has_gradient, no_gradient, per_sample_term
from train_procgen.errors import UsageError
from train_procgen.methods.base import Addon
from train_procgen.networks.network import Outputs
from train_procgen.networks.spec import PARTS_PREFIX
from train_procgen.runtime.backend import tf
from train_procgen.settings.network import Spaces
from train_procgen.settings.training import TrainConfig
from train_procgen.settings.user_code import UserCode, takes_arguments

_CROP_PADDING = 12


class Output(NamedTuple):
    logits: tf.Tensor
    values: tf.Tensor
    latent: tf.Tensor


@dataclass(frozen=True)
class RegularizerBatch:
    """The argument of a regularizer. Its attributes are public: docs/extending.md lists them."""

    frames: tf.Tensor
    actions: tf.Tensor
    advantages: tf.Tensor
    returns: tf.Tensor
    logits: tf.Tensor
    values: tf.Tensor
    latent: tf.Tensor
    weights: Mapping[str, tf.Variable]
    seeds: tf.Tensor
    forward: Callable[[tf.Tensor], Output]
    kl: Callable[[tf.Tensor, tf.Tensor], tf.Tensor]


class Regularizers(Addon):
    """Adds each regularizer's term to the loss, and logs it unweighted."""

    _key = "regularizers"
    needs = ("seeds",)

    def __init__(self, config: TrainConfig, code: UserCode, spaces: Spaces) -> None:
        super().__init__(config)
        self._code = code
        if "drac" in config.regularizers and len(spaces.obs_shape) != 3:
            raise UsageError(f"--regularizer drac crops images, and the environment has {spaces}")

    def setup(self) -> None:
        for name in self._code.names("regularizer"):
            if not takes_arguments(self._code.get("regularizer", name), 1):
                raise UsageError(f"--regularizer {name} must take one argument, the batch")

    def loss(self, outputs: Outputs, batch: Batch) -> Terms:
        def by_position(outputs: Outputs) -> Output:
            return Output(outputs.logits, outputs.values, outputs.latent)

        argument = RegularizerBatch(
            frames=batch["obs"],
            **{name: batch[name] for name in ("actions", "advantages", "returns", "seeds")},
            **by_position(outputs)._asdict(),
            weights={
                n: v for n, v in self.network.trainable.items() if not n.startswith(PARTS_PREFIX)
            },
            forward=lambda frames: by_position(outputs.forward(frames)),
            kl=lambda logits, other: self.network.distribution(logits).kl(other),
        )
        terms, weighted = {}, []
        for name, coef in self.config.regularizers.items():
            function = {"l2": l2, "drac": drac}.get(name) or self._code.get("regularizer", name)
            description = f"the result of --regularizer {name}"
            term = per_sample_term(function(argument), batch, description)
            terms[name.rpartition(":")[2]] = term
            if has_gradient(term, self.network.trainable.values()):
                weighted.append(coef * term)
            elif coef:
                raise no_gradient(description, "set its --regularizer_coef to 0")
        return terms | ({"loss": sum(weighted[1:], start=weighted[0])} if weighted else {})


def l2(batch: RegularizerBatch) -> tf.Tensor:
    """Half the sum of the squares of all weights but the biases."""
    return tf.add_n([tf.nn.l2_loss(w) for w in batch.weights.values() if len(w.shape) > 1])


def drac(batch: RegularizerBatch) -> tf.Tensor:
    """How far a random crop moves the policy and the value (Raileanu et al., arXiv 2006.12862)."""
    cropped = batch.forward(random_crop(batch.frames, batch.seeds))
    policy = batch.kl(tf.stop_gradient(batch.logits), cropped.logits)
    return policy + tf.square(tf.stop_gradient(batch.values) - cropped.values)


def random_crop(frames: tf.Tensor, seeds: tf.Tensor) -> tf.Tensor:
    """Pad each frame by repeating its edge, and cut a frame of the same size out of that."""
    shifts = seeds % (2 * _CROP_PADDING + 1) - _CROP_PADDING
    for axis in (1, 2):
        side = frames.shape[axis]
        sources = tf.clip_by_value(tf.range(side) + shifts[:, axis - 1, None], 0, side - 1)
        frames = tf.gather(frames, sources, axis=axis, batch_dims=1)
    return frames
