"""The network: a trunk, an optional LSTM, a policy head and a value head.

Everything after the trunk is float32, whatever the precision of the convolutions.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import numpy as np

from train_procgen.arrays import Array, Batch
from train_procgen.errors import UsageError
from train_procgen.networks.compute import Compute
from train_procgen.networks.distributions import Categorical, Distribution, Gaussian
from train_procgen.networks.impala import Impala
from train_procgen.networks.keras_module import KerasModule, KerasTrunk, TrunkFunction
from train_procgen.networks.lstm import run_lstm
from train_procgen.networks.mlp import Mlp
from train_procgen.networks.moments import Moments, ObsNormalizer
from train_procgen.networks.spec import (
    PARTS_PREFIX,
    VALUE_PREFIX,
    NetworkSpec,
    check_arrays,
    orthogonal,
)
from train_procgen.runtime.backend import tf
from train_procgen.settings.network import MLP

_GAINS = {"lstm/wx": 1.0, "lstm/wh": 1.0, "pi/w": 0.01, "vf/w": 1.0}
_VALUE_DROPOUT_PLACE = 1000  # past the places of the policy's trunk
Trunk = KerasTrunk | Impala | Mlp


class Network:
    """`variables` has every weight by name, with those of the layers that parts have added."""

    def __init__(
        self,
        spec: NetworkSpec,
        compute: Compute,
        rng: np.random.Generator,
        make_trunk: TrunkFunction | None = None,
        training_mode: bool = False,
    ) -> None:
        self._device, self.modules = compute.device, list[KerasModule]()
        self.variables: dict[str, tf.Variable] = {}

        def add_trunk(prefix: str) -> Trunk:
            if make_trunk:
                name, precision = f"{prefix}trunk", compute.precision
                custom = KerasTrunk(make_trunk, name, spec, precision, training_mode, rng)
                self.modules.append(custom.module)
                self.variables |= custom.variables
                return custom
            place = _VALUE_DROPOUT_PLACE if prefix else 0
            trunk = Mlp(spec, rng) if spec.trunk == MLP else Impala(spec, compute, rng, place)
            self.variables |= {prefix + name: v for name, v in trunk.variables.items()}
            return trunk

        with tf.device(compute.device):
            self.trunk = add_trunk("")
            self.spec = dataclasses.replace(spec, latent=self.trunk.latent)
            for name, shape in self.spec.head_shapes().items():
                first = orthogonal(shape, _GAINS[name], rng) if len(shape) > 1 else tf.zeros(shape)
                self.variables[name] = tf.Variable(first)
            self.value_trunk = add_trunk(VALUE_PREFIX) if spec.value_network == "separate" else None
        self.distribution: type[Distribution] = Gaussian if spec.continuous else Categorical
        self.normalizer = ObsNormalizer(spec)
        # These three are for the parts, which have no other use for `spec`.
        self.obs_shape, self.latent_size = spec.input_shape, self.spec.latent
        self.num_actions = spec.actions

    @property
    def trainable(self) -> dict[str, tf.Variable]:
        frozen = {n for each in self.modules for n in each.variables.keys() - each.trainable.keys()}
        return {name: v for name, v in self.variables.items() if name not in frozen}

    @property
    def value_variables(self) -> dict[str, tf.Variable]:
        """The trainable variables of the value head, and of its trunk if that is separate."""
        return {n: v for n, v in self.trainable.items() if n.startswith((VALUE_PREFIX, "vf/"))}

    def add_layer(self, name: str, layer: Any, input_shape: Sequence[int]) -> KerasModule:
        if not isinstance(layer, tf.keras.layers.Layer):
            raise UsageError(f"add_layer takes a Keras layer, and {name} is {type(layer).__name__}")
        if any(module.name == PARTS_PREFIX + name for module in self.modules):
            raise UsageError(f"there are two layers named {name}: rename one of them")
        with tf.device(self._device):
            module = KerasModule(PARTS_PREFIX + name, layer, tf.zeros([2, *input_shape]), True)
        self.modules.append(module)
        self.variables |= module.variables
        return module

    def require_added(self, attributes: Mapping[str, Any], owner: str) -> None:
        """Refuse a trainable layer or variable that a part keeps but has not added."""
        known = {id(variable) for variable in self.variables.values()}
        for name, value in attributes.items():
            is_layer = hasattr(value, "trainable_weights") and value.trainable
            weights = [w.value for w in value.trainable_weights] if is_layer else [value]
            is_unknown = any(
                isinstance(w, tf.Variable) and w.trainable and id(w) not in known for w in weights
            )
            if is_unknown or (is_layer and not value.built):
                raise UsageError(
                    f"nothing would train or save {owner}.{name}: make it a Keras layer, and pass "
                    "it through add_layer"
                )

    def statistics_beside(self, trained: Mapping[str, tf.Variable]) -> dict[str, tf.Variable]:
        """The batch statistics of the Keras layers that have variables among `trained`."""
        modules = [module for module in self.modules if module.trainable.keys() & trained.keys()]
        return {name: v for module in modules for name, v in module.statistics.items()}

    def __call__(self, batch: Batch, *, portable: bool = False) -> Outputs:
        """Run on "obs", with the batch's "dropout_keys", "states" and "masks" if it has them.

        With `portable`, the graph has TensorFlow's own operations only, and not the C kernel.
        """
        return Outputs(self, batch, portable)

    def initial_states(self, count: int) -> Array | None:
        return np.zeros((count, 2 * self.spec.lstm), np.float32) if self.spec.lstm else None

    def get_weights(self) -> dict[str, Array]:
        """Copy the weights. The statistics of the observations count as weights."""
        moments = map(np.array, self.normalizer.moments)
        statistics = dict(zip(self.spec.statistics_shapes(), moments, strict=False))
        return {name: v.numpy() for name, v in self.variables.items()} | statistics

    def set_weights(self, weights: Mapping[str, Array]) -> None:
        statistics = self.spec.statistics_shapes()
        check_arrays(weights, {n: tuple(v.shape) for n, v in self.variables.items()} | statistics)
        for name, variable in self.variables.items():
            variable.assign(weights[name])
        if statistics:
            self.normalizer.moments = Moments(*(weights[n].astype(np.float64) for n in statistics))

    @contextmanager
    def using_weights(self, weights: Mapping[str, Array]) -> Iterator[None]:
        """Run the block with other weights, such as an earlier policy's."""
        present = self.get_weights()
        self.set_weights(present | dict(weights))
        try:
            yield
        finally:
            self.set_weights(present)


class Outputs:
    """The network's outputs for a batch, as tensors. Each is computed when it is first read."""

    def __init__(self, network: Network, batch: Batch, portable: bool) -> None:
        self._network, self._batch, self._portable = network, batch, portable

    def forward(self, obs: tf.Tensor) -> Outputs:
        """The outputs for other observations, under the same dropout masks and LSTM states."""
        return Outputs(self._network, self._batch | {"obs": obs}, self._portable)

    @cached_property
    def latent(self) -> tf.Tensor:
        """The trunk's features, as [sample, latent]."""
        return self._features(self._network.trunk)

    @cached_property
    def states(self) -> tf.Tensor:
        """The LSTM's state after each sample."""
        states, masks = self._batch["states"], self._batch.get("masks")
        return run_lstm(self._network.variables, self.latent, states, masks)

    @cached_property
    def logits(self) -> tf.Tensor:
        """The policy's logits. For continuous actions: the means, then the log deviations."""
        spec = self._network.spec
        if spec.value_network == "shared":
            logits = self._both_heads[:, : spec.actions]
        else:
            logits = self._head("pi", self._head_input)
        if not spec.continuous:
            return logits
        return tf.concat([logits, tf.zeros_like(logits) + self._network.variables["pi/logstd"]], 1)

    @cached_property
    def values(self) -> tf.Tensor:
        """The values, as [sample]. Where the value is a distribution, they are its means."""
        if support := self._network.spec.value_support:
            centers = np.array(support, np.float32)
            return tf.reduce_sum(tf.nn.softmax(self._value_head) * centers, axis=1)
        return self._value_head[:, 0]

    @property
    def value_logits(self) -> tf.Tensor:
        """The logits of the value's distribution, as [sample, bin]."""
        if not self._network.spec.value_support:
            raise UsageError("outputs.value_logits needs an algorithm that has a value_support")
        return self._value_head

    @cached_property
    def policy(self) -> Distribution:
        return self._network.distribution(self.logits)

    def kl_from(self, old_logits: tf.Tensor) -> tf.Tensor:
        """KL(the policy of `old_logits` || this policy), for each sample."""
        return self._network.distribution(old_logits).kl(self.logits)

    @cached_property
    def _value_head(self) -> tf.Tensor:
        network = self._network
        if network.spec.value_network == "shared":
            return self._both_heads[:, network.spec.actions :]
        if network.value_trunk:
            return self._head("vf", self._features(network.value_trunk))
        return self._head("vf", tf.stop_gradient(self._head_input))

    @cached_property
    def _head_input(self) -> tf.Tensor:
        units = self._network.spec.lstm
        return self.states[:, units:] if units else self.latent

    @cached_property
    def _both_heads(self) -> tf.Tensor:
        """The logits and the value from one matrix product."""
        variables, features = self._network.variables, self._head_input
        kernel, bias = (tf.concat([variables[f"pi/{p}"], variables[f"vf/{p}"]], -1) for p in "wb")
        return tf.matmul(features, kernel) + bias

    def _features(self, trunk: Trunk) -> tf.Tensor:
        obs, dropout_keys = self._batch["obs"], self._batch.get("dropout_keys")
        return tf.cast(trunk(tf.convert_to_tensor(obs), dropout_keys, self._portable), tf.float32)

    def _head(self, name: str, features: tf.Tensor) -> tf.Tensor:
        variables = self._network.variables
        return tf.matmul(features, variables[f"{name}/w"]) + variables[f"{name}/b"]
