"""Clips one flat gradient and applies an optimizer to it. It also holds that optimizer's state."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from train_procgen.arrays import Array, State
from train_procgen.core.attributes import Attributes
from train_procgen.core.optimizers import Optimizer, Slots, Step
from train_procgen.errors import UsageError
from train_procgen.networks.compute import Compute
from train_procgen.networks.spec import check_arrays
from train_procgen.runtime.backend import lean_call, tf
from train_procgen.settings.user_code import OPTIMIZERS, name_of


class Stepper:
    """Applies flat buffers: the gradient of `variables`, then the changes of `statistics`.

    `statistics` are weights that a forward pass updates, such as batch normalization's.
    """

    def __init__(
        self,
        variables: Mapping[str, tf.Variable],
        statistics: Mapping[str, tf.Variable],
        compute: Compute,
        rule: Optimizer,
        max_norm: float | None,
    ) -> None:
        if not isinstance(rule.slots, Mapping) or rule.slots.keys() & {"step", "array"}:
            raise UsageError(
                f"{type(rule).__name__}.slots must be a dict from names, other than step and "
                "array, to initial values, such as {'momentum': 0.0}"
            )
        self.variables, self.statistics = variables, statistics
        self._compute, self._rule, self._max_norm = compute, rule, max_norm
        self._shapes = {name: tuple(variable.shape) for name, variable in variables.items()}
        self._sizes = [math.prod(shape) for shape in self._shapes.values()]
        with tf.device(compute.device):
            self._slots = {
                key: tf.Variable(tf.fill([sum(self._sizes)], float(first)))
                for key, first in rule.slots.items()
            }
            self._count = tf.Variable(0, dtype=tf.float64)
        self._compiled: dict[int, Any] = {}  # by the length of the buffer

    def apply(self, flat: Array | tf.Tensor, lr: float) -> tf.Tensor:
        """Take one step, and return the gradient's norm before clipping.

        If anything is not finite, no step is taken and the result is nan. The result stays on the
        device, so that the host prepares the next minibatch while a GPU takes this step.
        """
        with self._compute.scope():
            if len(flat) not in self._compiled:
                function = tf.function(self._trace, autograph=False, jit_compile=self._compute.xla)
                specs = tf.TensorSpec([len(flat)]), tf.TensorSpec([])
                self._compiled[len(flat)] = lean_call(function.get_concrete_function(*specs))
            return self._compiled[len(flat)]([flat, np.array(lr, np.float32)])

    @property
    def rule_name(self) -> str:
        return type(self._rule).__name__

    @property
    def name(self) -> str:
        """Which optimizer this is: its value of --optimizer, and the fingerprint of a user's."""
        name = name_of(type(self._rule))
        built_in = {path: short for short, path in OPTIMIZERS.items()}
        digest = (self._rule.config.code or {}).get("optimizer", {}).get(name)
        return f"{name} version {digest}" if digest else built_in.get(name, name)

    def by_name(self, flat: Array) -> dict[str, Array]:
        """Cut the start of a flat vector into one array for each variable."""
        named = zip(self._shapes.items(), np.split(flat, np.cumsum(self._sizes)), strict=False)
        return {name: part.reshape(shape) for (name, shape), part in named}

    def export_state(self) -> State:
        slots = {key: self.by_name(slot.numpy()) for key, slot in self._slots.items()}
        return {"step": int(self._count.numpy()), **slots}

    def fits(self, state: State | None) -> bool:
        """Whether a stored state has this optimizer's slots, for the same variables."""
        if state is None or state.keys() != {"step", *self._slots}:
            return False
        return all(state[key].keys() == self._shapes.keys() for key in self._slots)

    def restore_state(self, state: State | None) -> None:
        """Start afresh unless the state `fits`."""
        if state is None or not self.fits(state):
            self._count.assign(0)
            for key, slot in self._slots.items():
                slot.assign(tf.fill(slot.shape, float(self._rule.slots[key])))
            return
        self._count.assign(state["step"])
        for key, slot in self._slots.items():
            check_arrays(state[key], self._shapes)
            slot.assign(np.concatenate([state[key][name].ravel() for name in self._shapes]))

    def _trace(self, flat: tf.Tensor, lr: tf.Tensor) -> tf.Tensor:
        changed = [*self.variables.values(), *self.statistics.values()]
        all_sizes, size = [math.prod(variable.shape) for variable in changed], sum(self._sizes)
        gradient, rest = flat[:size], flat[size:]
        norm, count = tf.norm(gradient), self._count + 1
        if self._max_norm is not None:
            gradient *= self._max_norm / tf.maximum(norm + self._rule._clip_padding, self._max_norm)
        change, slots = self._step(gradient, lr, count)
        if decay := self._rule.config.weight_decay:  # of all but biases and the like
            decayed = [v if v.shape.rank > 1 else tf.zeros_like(v) for v in self.variables.values()]
            change += lr * decay * _joined(decayed)
        finite = tf.math.is_finite(norm + tf.reduce_sum(rest) + tf.reduce_sum(change))
        for key, slot in self._slots.items():
            slot.assign(tf.where(finite, slots[key], slot))
        self._count.assign(tf.where(finite, count, self._count))
        if self.statistics:
            change = tf.concat([change, -flat[size : sum(all_sizes)]], 0)
        parts = tf.split(tf.where(finite, change, 0.0), all_sizes)
        for variable, part in zip(changed, parts, strict=True):
            variable.assign_sub(tf.reshape(part, variable.shape))
        return tf.where(finite, norm, math.nan)

    def _step(self, gradient: tf.Tensor, lr: tf.Tensor, count: tf.Tensor) -> Step:
        """The rule's change of all variables, and its new slots, as flat vectors."""
        if self._rule._is_elementwise:
            return self._rule.step("", gradient, None, dict(self._slots), lr, count)
        attributes = Attributes(self._rule, ())
        attributes.adopt()
        before, gradients = attributes.fingerprints(), self._by_variable(gradient)
        slots = {key: self._by_variable(slot) for key, slot in self._slots.items()}
        steps = [
            self._checked_step(name, gradients[name], {k: slots[k][name] for k in slots}, lr, count)
            for name in self.variables
        ]
        if changed := attributes.fingerprints().items() - before.items():
            name, _ = min(changed)
            raise UsageError(
                f"{self.rule_name}.step changes self.{name}, but its Python code runs only when it "
                "is traced: use slots and count for whatever changes from step to step"
            )
        new_slots = {key: _joined([new[key] for _, new in steps]) for key in slots}
        return _joined([change for change, _ in steps]), new_slots

    def _checked_step(
        self, name: str, gradient: tf.Tensor, slots: Slots, lr: tf.Tensor, count: tf.Tensor
    ) -> Step:
        weights, keys = tf.convert_to_tensor(self.variables[name]), set(slots)
        result = self._rule.step(name, gradient, weights, slots, lr, tf.cast(count, tf.float32))
        whose = f"{self.rule_name}.step"
        is_pair = isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], dict)
        if not is_pair or result[1].keys() != keys:
            raise UsageError(
                f"{whose} must return the change and a dict of the slots {sorted(keys)}"
            )
        for what, value in {"the change": result[0], **result[1]}.items():
            if (shape := getattr(value, "shape", ())) != gradient.shape:
                raise UsageError(
                    f"{whose} returned {what} with shape {shape} for {name}, which has shape "
                    f"{gradient.shape}"
                )
        return result

    def _by_variable(self, flat: tf.Tensor) -> dict[str, tf.Tensor]:
        parts = zip(self._shapes.items(), tf.split(flat, self._sizes), strict=True)
        return {name: tf.reshape(part, shape) for (name, shape), part in parts}


def _joined(tensors: list[tf.Tensor]) -> tf.Tensor:
    return tf.concat([tf.reshape(tensor, [-1]) for tensor in tensors], 0)
