"""Keras layers that users supply: a trunk, or the layers that a part adds."""

from __future__ import annotations

import random
import re
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from typing import Any

import numpy as np

from train_procgen.arrays import Array
from train_procgen.errors import UsageError
from train_procgen.networks.compute import Compute
from train_procgen.networks.convolutions import space_to_depth
from train_procgen.networks.spec import PARTS_PREFIX, NetworkSpec
from train_procgen.networks.trunk_stages import (
    computing_stages_with,
    listing_stages,
    stage_function_for,
)
from train_procgen.runtime.backend import tf
from train_procgen.settings.network import DEPTHS, takes_depths
from train_procgen.settings.user_code import takes_arguments

TrunkFunction = Callable[..., Any]  # it takes no arguments, or only `depths`
_SEED_STATE = "seed_generator_state"  # the name of the variable behind each random layer
_TRAINING: ContextVar[TrainingPass | None] = ContextVar("training", default=None)


class KerasModule:
    """A built layer, whose weights are named `NAME_INDEX/WEIGHT`. It is called on one tensor.

    With `has_training_mode`, it is called with `training=True` inside a learner's loss.
    """

    def __init__(self, name: str, layer: Any, example: tf.Tensor, has_training_mode: bool) -> None:
        self.name, self.layer, self.has_training_mode = name, layer, has_training_mode
        self.is_added = name.startswith(PARTS_PREFIX)  # by an algorithm or an add-on
        self.example_output = self(example)
        weights = {f"{name}_{i}/{weight.name}": weight for i, weight in enumerate(layer.weights)}
        self.variables = {key: weight.value for key, weight in weights.items()}
        frozen = {id(weight) for weight in layer.non_trainable_weights}
        self.trainable = {k: w.value for k, w in weights.items() if id(w) not in frozen}
        self.statistics = {
            key: weight.value
            for key, weight in weights.items()
            if has_training_mode
            and self.trainable
            and id(weight) in frozen
            and weight.dtype == "float32"
        }
        seeds = [v for v in layer.non_trainable_variables if v.name == _SEED_STATE]
        self.is_random = has_training_mode and bool(seeds)

    def __call__(self, inputs: tf.Tensor) -> tf.Tensor:
        inputs, training = tf.cast(inputs, tf.float32), _TRAINING.get()
        if training and self.has_training_mode and self.layer.trainable:
            return training.call(self, inputs)
        return self.layer(inputs, training=False)


class KerasTrunk:
    """A user's trunk. It maps float frames, from 0 to 255 as in baselines, to [batch, latent].

    `stages` has the shapes of its `ImpalaStage` layers, in the order in which they run.
    """

    def __init__(
        self,
        make: TrunkFunction,
        name: str,
        spec: NetworkSpec,
        compute: Compute,
        training_mode: bool,
        rng: np.random.Generator,
    ) -> None:
        arguments = {"depths": spec.depths} if takes_depths(make) else {}
        if isinstance(make, tf.keras.layers.Layer) or not (arguments or takes_arguments(make, 0)):
            raise UsageError(
                "--network must be a function without arguments, or with only `depths`, that "
                "returns a Keras layer. baselines' `lambda x: build_impala_cnn(x, depths=D)` is "
                "network='impala', depths=D here"
            )
        example = tf.zeros([2, *spec.trunk_input_shape])
        with seeded_keras(rng), _keras_precision(compute.precision):
            if not isinstance(layer := make(**arguments), tf.keras.layers.Layer):
                raise UsageError(f"--network must return a Keras layer, not {type(layer).__name__}")
            training_mode = training_mode or getattr(make, "training_mode", False)
            with listing_stages() as self.stages:
                self.module = KerasModule(name, layer, example, training_mode)
            if arguments and spec.depths != DEPTHS:
                _refuse_ignored_depths(make, spec.depths, layer, example)
        if len(shape := self.module.example_output.shape) != 2:
            raise UsageError(f"--network must map frames to [batch, latent], not {shape}")
        self.latent, self.variables = int(shape[1]), self.module.variables
        self._fold = spec.space_to_depth
        self._stage_function = stage_function_for(compute, self.stages)

    def __call__(self, obs: tf.Tensor, _keys: tf.Tensor | None, portable: bool) -> tf.Tensor:
        """Return the features, [sample, latent]. With `portable`, never use the C kernel."""
        obs = space_to_depth(obs, self._fold)
        if portable:
            return self.module(obs)
        with computing_stages_with(self._stage_function):
            return self.module(obs)

    def renamed(self, arrays: dict[str, Array]) -> dict[str, Array]:
        """Give baselines' `layer_N/kernel` and `layer_N/bias` the names of this trunk's weights.

        They are matched by name if the Keras layers have those names, and otherwise by order.
        """
        theirs = [name for name in arrays if name.startswith("layer_")]
        if len(theirs) != len(self.variables):
            raise UsageError(
                f"its trunk has {len(theirs)} weights, and the network's has {len(self.variables)}"
            )
        paths = [re.sub(r".*/(?=layer_\d+/)", "", w.path) for w in self.module.layer.weights]
        order = paths if set(paths) == set(theirs) else theirs
        names = dict(zip(order, self.variables, strict=True))
        return {names.get(name, name): array for name, array in arrays.items()}


class TrainingPass:
    """The context in which a learner traces its loss, and Keras layers are in training mode.

    They are called without side effects. Their random numbers come from the micro-batch's `seeds`,
    and their new statistics are collected for the optimizer. So streams cannot race, the learners
    agree, and a resume is exact. Of several calls of one layer, the first counts.
    """

    def __init__(self, seeds: tf.Tensor | None) -> None:
        self._seeds = seeds
        self._new_values: dict[Any, tf.Tensor] = {}
        self._losses: dict[KerasModule, list[tf.Tensor]] = {}

    def __enter__(self) -> TrainingPass:
        self._token = _TRAINING.set(self)
        return self

    def __exit__(self, *_: object) -> None:
        _TRAINING.reset(self._token)

    def call(self, module: KerasModule, inputs: tf.Tensor) -> tf.Tensor:
        layer, state = module.layer, module.layer.non_trainable_variables
        before = [self._initial(v, f"{module.name}/{index}") for index, v in enumerate(state)]
        trainable = [variable.value for variable in layer.trainable_variables]
        outputs, after, losses = layer.stateless_call(
            trainable, before, inputs, training=True, return_losses=True
        )
        self._losses.setdefault(module, losses)
        for variable, value in zip(state, after, strict=True):
            self._new_values.setdefault(variable.value.ref(), value)
        return outputs

    def change_of(self, variable: tf.Variable) -> tf.Tensor:
        return self._new_values.get(variable.ref(), variable) - variable

    def layer_losses(self, trained: Mapping[str, tf.Variable]) -> Iterator[dict[str, tf.Tensor]]:
        """The terms of `layer.losses`, for the layers that were called and are being trained."""
        for module, losses in self._losses.items():
            if losses and module.trainable.keys() & trained.keys():
                total = tf.add_n([tf.reduce_sum(tf.cast(loss, tf.float32)) for loss in losses])
                yield {"loss": total, f"{module.name.removeprefix('parts/')}_losses": total}

    def _initial(self, variable: Any, place: str) -> Any:
        if variable.name != _SEED_STATE:
            return variable.value
        assert self._seeds is not None
        salt = [zlib.crc32(place.encode()) >> 1, 0]
        return tf.cast(tf.bitwise.bitwise_xor(self._seeds[0], salt), variable.dtype)


def _refuse_ignored_depths(
    make: TrunkFunction, depths: tuple[int, ...], layer: Any, example: tf.Tensor
) -> None:
    """Refuse a `layer` whose weights have the shapes that they would have at the default depths."""
    usual_shapes = None
    with suppress(Exception):  # a function that fails on other depths does not ignore them
        (usual := make(depths=DEPTHS))(example)
        usual_shapes = [weight.shape for weight in usual.weights]
    if usual_shapes == [weight.shape for weight in layer.weights]:
        raise UsageError(
            f"--depths and --width ask for the channels {depths}, but the function of --network "
            f"builds the same weights as for {DEPTHS}: make it use its argument `depths`"
        )


@contextmanager
def seeded_keras(rng: np.random.Generator) -> Iterator[None]:
    """Keras's initializers take their seeds from Python's global generator, so seed that."""
    before = random.getstate()
    random.seed(int(rng.integers(2**31)))
    try:
        yield
    finally:
        random.setstate(before)


@contextmanager
def _keras_precision(precision: str) -> Iterator[None]:
    settings = tf.keras.mixed_precision
    before = settings.global_policy()
    settings.set_global_policy("mixed_bfloat16" if precision == "bfloat16" else "float32")
    try:
        yield
    finally:
        settings.set_global_policy(before)
