"""Runs the `ImpalaStage` layers of a user's trunk on the C kernel or on TensorFlow's operations.

Keras passes a layer nothing of the run, so the trunk sets a context around each of its calls.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar

from train_procgen.networks.compute import Compute, StageShape, why_not_these_stages
from train_procgen.networks.convolutions import stages
from train_procgen.networks.kernel.library import BLOCK, path_of
from train_procgen.networks.native import NativeConvolutions
from train_procgen.runtime.backend import tf

StageFunction = Callable[["tf.Tensor", Sequence["tf.Tensor"]], "tf.Tensor"]
_STAGE_FUNCTION: ContextVar[StageFunction] = ContextVar("stage_function", default=stages)


def apply_stage(x: tf.Tensor, weights: Sequence[tf.Tensor]) -> tf.Tensor:
    """Apply one stage to `x`, [sample, height, width, channel], as the enclosing trunk chooses."""
    return _STAGE_FUNCTION.get()(x, weights)


@contextmanager
def computing_stages_with(function: StageFunction) -> Iterator[None]:
    token = _STAGE_FUNCTION.set(function)
    try:
        yield
    finally:
        _STAGE_FUNCTION.reset(token)


@contextmanager
def listing_stages() -> Iterator[list[StageShape]]:
    """Compute stages with TensorFlow's operations, and list the shape of each one that is run."""
    shapes: list[StageShape] = []

    def function(x: tf.Tensor, weights: Sequence[tf.Tensor]) -> tf.Tensor:
        if tf.executing_eagerly():  # Keras also traces layers, to infer their shapes
            shapes.append(_shape_of(x, weights))
        return stages(x, weights)

    with computing_stages_with(function):
        yield shapes


def stage_function_for(compute: Compute, shapes: Sequence[StageShape]) -> StageFunction:
    """Choose the C kernel if `compute` has it and it can run all stages of these `shapes`."""
    path = compute.instructions and path_of(compute.instructions)
    return NativeStages(path) if path and not why_not_these_stages(shapes) else stages


class NativeStages:
    """Computes single stages with the C kernel, and owns the buffers of all their call sites."""

    def __init__(self, library_path: str) -> None:
        self._on_features = NativeConvolutions(library_path, takes_features=True)
        self._on_frames = NativeConvolutions(library_path)

    def __call__(self, x: tf.Tensor, weights: Sequence[tf.Tensor]) -> tf.Tensor:
        # The sides are unknown after a layer of the user's that loses the static shape.
        if not x.shape[1:].is_fully_defined() or why_not_these_stages([_shape_of(x, weights)]):
            return stages(x, weights)
        if x.shape[-1] % BLOCK == 0:
            return self._on_features(x, weights, None)
        # The kernel's layer for frames takes any channels. It divides by 255, which this undoes.
        return self._on_frames(x, [255 * weights[0], *weights[1:]], None)


def _shape_of(x: tf.Tensor, weights: Sequence[tf.Tensor]) -> StageShape:
    return StageShape(tuple(x.shape[1:]), weights[0].shape[-1], x.dtype.name)
