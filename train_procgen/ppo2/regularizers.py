"""Terms that are added to the loss. The built-in ones are functions just like a user's."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from train_procgen.errors import UsageError
from train_procgen.networks.policy import Output
from train_procgen.parallel.backend import tf

_CROP_PADDING = 12


@dataclass(frozen=True)
class Batch:
    """What a regulariser gets. Its attributes are public: docs/extending.md lists them."""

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


Regularizer = Callable[[Batch], tf.Tensor]


def l2(batch: Batch) -> tf.Tensor:
    """Half the sum of the squares of all weights but the biases."""
    return tf.add_n([tf.nn.l2_loss(w) for w in batch.weights.values() if len(w.shape) > 1])


def drac(batch: Batch) -> tf.Tensor:
    """How far a random crop moves policy and value (Raileanu et al., arXiv 2006.12862)."""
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


def term_of(name: str, own: Mapping[str, Regularizer], batch: Batch) -> tf.Tensor:
    """The named term as [sample], unweighted. `own` has the functions that the user passed."""
    function = {"l2": l2, "drac": drac, **own}.get(name)
    if function is None:
        raise UsageError(f"training on needs the function {name} again, as regularizer=")
    term = function(batch)
    if not tf.is_tensor(term) or term.shape.rank not in (0, 1):
        found = f"shape {term.shape}" if tf.is_tensor(term) else type(term).__name__
        raise UsageError(
            f"--regularizer {name} must return a tensor of one number, or of one for each sample, "
            f"not {found}"
        )
    return tf.cast(term, tf.float32) + tf.zeros_like(batch.values)
