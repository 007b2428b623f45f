"""A trunk that a user supplies, as a function that returns a Keras layer."""

from __future__ import annotations

import random
import re
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from train_procgen.arrays import Array
from train_procgen.config.user_code import takes_arguments
from train_procgen.errors import UsageError
from train_procgen.networks.spec import NetworkSpec
from train_procgen.parallel.backend import tf
from train_procgen.parallel.compute import Compute

TrunkFunction = Callable[[], Any]
_TRUNK_ADVICE = (
    "--network must be a function without arguments that returns a Keras layer. baselines' "
    "`lambda x: build_impala_cnn(x, depths=D)` is network='impala', depths=D here"
)


class KerasTrunk:
    """The layer maps float frames, still from 0 to 255 as in baselines, to [batch, latent]."""

    def __init__(
        self, make: TrunkFunction, spec: NetworkSpec, compute: Compute, rng: np.random.Generator
    ) -> None:
        with _keras_defaults(compute.precision, seed=int(rng.integers(2**31))):
            if isinstance(make, tf.keras.layers.Layer) or not takes_arguments(make, 0):
                raise UsageError(_TRUNK_ADVICE)
            self._layer = make()
            if not isinstance(self._layer, tf.keras.layers.Layer):
                raise UsageError(
                    f"network must return a Keras layer, not {type(self._layer).__name__}"
                )
            latent = self(tf.zeros([2, *spec.input_shape], spec.dtype), None)
        if len(latent.shape) != 2:
            raise UsageError(f"network must map frames to [batch, latent], not {latent.shape}")
        self.latent = int(latent.shape[1])
        self.variables = {
            f"trunk_{index}/{weight.name}": weight.value
            for index, weight in enumerate(self._layer.weights)
        }
        frozen = {id(weight.value) for weight in self._layer.non_trainable_weights}
        self.frozen = {name for name, value in self.variables.items() if id(value) in frozen}
        if len(self._layer.non_trainable_variables) > 0:
            warnings.warn(
                "network has state that is not trained. It is always called with training=False, "
                "so Keras dropout is off and batch normalisation's statistics stay as they are.",
                stacklevel=1,
            )

    def renamed(self, arrays: dict[str, Array]) -> dict[str, Array]:
        """Give baselines' `layer_N/kernel` and `layer_N/bias` the names of this trunk's weights.

        They are matched by name if the Keras layers have those names, and otherwise by order.
        """
        theirs = [name for name in arrays if name.startswith("layer_")]
        if len(theirs) != len(self.variables):
            raise UsageError(
                f"its trunk has {len(theirs)} weights, and the network's has {len(self.variables)}"
            )
        paths = [re.sub(r".*/(?=layer_\d+/)", "", weight.path) for weight in self._layer.weights]
        order = paths if set(paths) == set(theirs) else theirs
        names = dict(zip(order, self.variables, strict=True))
        return {names.get(name, name): array for name, array in arrays.items()}

    def __call__(self, frames: tf.Tensor, dropout_keys: tf.Tensor | None) -> tf.Tensor:
        return self._layer(tf.cast(frames, tf.float32), training=False)


@contextmanager
def _keras_defaults(precision: str, seed: int) -> Iterator[None]:
    """Keras takes new layers' precision, and their initialisers' seeds, from global state."""
    settings = tf.keras.mixed_precision
    policy, random_state = settings.global_policy(), random.getstate()
    settings.set_global_policy("mixed_bfloat16" if precision == "bfloat16" else "float32")
    random.seed(seed)
    try:
        yield
    finally:
        settings.set_global_policy(policy)
        random.setstate(random_state)
