"""Checks what a loss function returns: as it is traced, and again if a step has failed."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from train_procgen.arrays import Batch
from train_procgen.core.batch import per_sample
from train_procgen.core.policy import Hook, Policy
from train_procgen.errors import UsageError
from train_procgen.networks.keras_module import TrainingPass
from train_procgen.networks.network import Outputs
from train_procgen.runtime.backend import tf

Terms = dict[str, "tf.Tensor"]
Loss = Callable[[Outputs, Batch], Terms]
# Operations on floats that pass no gradient back.
_FLAT = {
    *("StopGradient", "ZerosLike", "OnesLike", "PyFunc", "PyFuncStateless"),
    *("Round", "Floor", "Ceil", "Sign"),
}
_ONE_PER_SAMPLE = "must be a tensor of one number, or of one for each sample"


def terms_of(loss: Hook, outputs: Outputs, batch: Batch) -> Terms:
    """Call a loss function, and return its terms as float32 with one number per sample."""
    if not isinstance(terms := loss.call(outputs, batch), dict):
        raise UsageError(f"{loss.name} must return a dict of terms, not {type(terms).__name__}")
    return {name: per_sample_term(t, batch, _describe(loss, name)) for name, t in terms.items()}


def per_sample_term(term: Any, batch: Batch, description: str) -> tf.Tensor:
    """Check a loss term, and return it as float32 with one number per sample."""
    rows = next(iter(per_sample(batch).values()))
    shapes = ([], [1], rows.shape[:1]) if tf.is_tensor(term) and term.shape.rank is not None else ()
    if not any(term.shape.is_compatible_with(shape) for shape in shapes):
        found = f"shape {term.shape}" if tf.is_tensor(term) else type(term).__name__
        raise UsageError(f"{description} {_ONE_PER_SAMPLE}, not {found}")
    term = tf.cast(term, tf.float32)
    return term + tf.zeros(tf.shape(rows)[:1]) if term.shape.num_elements() == 1 else term


def has_gradient(term: tf.Tensor, variables: Iterable[tf.Variable]) -> bool:
    """Whether a chain of differentiable operations leads to `term` from any of `variables`.

    This reads the graph that is being traced, and adds nothing to it.
    """
    handles = {id(variable.handle) for variable in variables}
    graph = tf.compat.v1.get_default_graph()
    sources = {inner.op for outer, inner in graph.captures if id(outer) in handles}
    waiting, seen = [term.op], set()
    while waiting:
        if (operation := waiting.pop()) in sources:
            return True
        if operation not in seen and operation.type not in _FLAT:
            seen.add(operation)
            waiting += [
                t.op for t in operation.inputs if not (t.dtype.is_integer or t.dtype.is_bool)
            ]
    return False


def no_gradient(description: str, how_to_log: str) -> UsageError:
    return UsageError(
        f"{description} has no gradient, so it would train nothing. Compute it from the network's "
        "outputs, and not only from what the rollout recorded. If it is only for the log, "
        f"{how_to_log}"
    )


def is_zero(term: tf.Tensor) -> bool:
    """Whether a term is a constant 0, as that of a loss that is switched off."""
    operation = term.op
    if operation.type in ("AddV2", "Cast", "Fill"):
        return all(is_zero(t) for t in operation.inputs[operation.type == "Fill" :])
    value = tf.get_static_value(term)
    return operation.type == "ZerosLike" or (value is not None and not np.any(value))


def warn_of_side_effects() -> None:
    """Warn of operations in the graph being traced that keep a run from repeating."""
    kinds = {operation.type for operation in tf.compat.v1.get_default_graph().get_operations()}
    for prefixes, what, cure in (
        (
            ("Random", "Multinomial"),
            "uses TensorFlow's global random numbers",
            "use tf.random.stateless_* with the batch's seeds",
        ),
        (
            ("Assign",),
            "assigns to a variable, once for each micro-batch and from several threads",
            "assign in a hook such as after_update",
        ),
    ):
        if any(kind.startswith(prefixes) for kind in kinds):
            warnings.warn(
                f"the loss {what}, so the run will neither repeat nor resume exactly: {cure}",
                stacklevel=1,
            )


class Diagnosis:
    """Evaluates each loss function by itself, to name the cause of a step that has failed."""

    def __init__(
        self, policy: Policy, losses: Sequence[Hook], variables: Mapping[str, tf.Variable]
    ) -> None:
        self._policy, self._losses, self._variables = policy, losses, list(variables.values())

    def misshapen(self, minibatch: Batch) -> list[str]:
        """Describe the terms whose length, which a trace could not know, is wrong."""

        def flags(batch: Batch) -> dict[str, tf.Tensor]:
            samples = tf.shape(next(iter(per_sample(batch).values())))[0]
            with TrainingPass(batch.get("seeds")):
                return {
                    f"{_describe(loss, name)} {_ONE_PER_SAMPLE}": tf.size(term) != samples
                    for loss in self._losses
                    for name, term in terms_of(loss, self._policy.outputs(batch), batch).items()
                }

        return self._raised(flags, [minibatch])

    def not_finite(self, minibatches: Iterable[Batch]) -> list[str]:
        """Name the loss functions that have a term or a gradient that is not finite."""

        def flag(loss: Hook, batch: Batch) -> tf.Tensor:
            with tf.GradientTape() as tape, TrainingPass(batch.get("seeds")):
                terms = terms_of(loss, self._policy.outputs(batch), batch)
            gradients = tape.gradient(terms["loss"], self._variables) if "loss" in terms else []
            sums = [tf.reduce_sum(t) for t in (*terms.values(), *gradients) if t is not None]
            return ~tf.math.is_finite(tf.add_n([0.0, *sums]))

        return self._raised(lambda b: {f.name: flag(f, b) for f in self._losses}, minibatches)

    def _raised(
        self, flags: Callable[[Batch], dict[str, tf.Tensor]], minibatches: Iterable[Batch]
    ) -> list[str]:
        """The names of the flags that are true for any micro-batch."""
        names: list[str] = []

        def trace(batch: Batch) -> tf.Tensor:
            traced = flags(batch)
            names[:] = traced
            return tf.cast(tf.stack(list(traced.values())), tf.float32)

        compiled = self._policy.compile(trace)
        counts = np.sum([compiled.sum(minibatch) for minibatch in minibatches], axis=0)
        return [name for name, count in zip(names, counts, strict=True) if count]


def _describe(loss: Hook, term: str) -> str:
    return f"the term {term!r} of {loss.name}"
