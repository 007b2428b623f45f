"""The C kernel as one differentiable TensorFlow operation."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from train_procgen.arrays import Array
from train_procgen.networks.convolutions import convolutions, stages
from train_procgen.networks.dropout import labels_at
from train_procgen.networks.kernel.trunk import NativeTrunk
from train_procgen.networks.spare_threads import lent_threads
from train_procgen.networks.spec import CONVOLUTIONS_PER_STAGE
from train_procgen.runtime.backend import CustomGradients, tf

Definition = Callable[["tf.Tensor", "tf.Tensor"], "tf.Tensor"]


class NativeConvolutions:
    """Computes `convolutions` or, with `takes_features`, `stages`, in float32 with the C kernel."""

    def __init__(self, library_path: str, *, takes_features: bool = False, fold: int = 1) -> None:
        self._library_path, self._takes_features, self._fold = library_path, takes_features, fold

    def __call__(
        self,
        obs: tf.Tensor,
        weights: Sequence[tf.Tensor],
        keys: tf.Tensor | None,
        first_place: int = 0,
    ) -> tf.Tensor:
        shapes = [weight.shape for weight in weights]
        height, width = (side // self._fold for side in obs.shape[1:3])
        depths, labels = [shape[0] for shape in shapes[1 :: 2 * CONVOLUTIONS_PER_STAGE]], []
        for stage, depth in enumerate(depths):
            height, width, first = (
                height // 2,
                width // 2,
                first_place + stage * CONVOLUTIONS_PER_STAGE,
            )
            if keys is not None:
                labels += [
                    labels_at(place, (height, width, depth)) for place in (first + 1, first + 3)
                ]

        function = stages if self._takes_features else partial(convolutions, fold=self._fold)

        def definition(frames: tf.Tensor, flat: tf.Tensor) -> tf.Tensor:
            parts = tf.split(flat, [shape.num_elements() for shape in shapes])
            return function(frames, list(map(tf.reshape, parts, shapes)), keys, first_place)

        make_trunk = partial(
            NativeTrunk,
            self._library_path,
            obs.shape[1:],
            depths,
            labels,
            takes_features=self._takes_features,
            fold=self._fold,
        )
        call = _Call(make_trunk, definition, (height, width, depths[-1]))
        if not tf.executing_eagerly():
            weakref.finalize(self, call.release)
        flat = tf.concat([tf.reshape(weight, [-1]) for weight in weights], 0)
        return call(obs if obs.dtype == tf.uint8 else tf.cast(obs, tf.float32), flat, keys)


class _Call:
    """One call site of the C kernel in one graph.

    The activations stay in the trunk from the forward pass to the backward pass, because TensorFlow
    would copy them. Each thread's stream has its own graph, and so its own activations.

    `definition` computes the same output from the frames and the flat weights, in TensorFlow's
    operations. It is used for what the kernel cannot compute: gradients with respect to frames,
    and second derivatives. If the trunk takes features, they stand in the place of the frames, and
    the kernel computes their gradient.
    """

    def __init__(
        self,
        make_trunk: Callable[[], NativeTrunk],
        definition: Definition,
        output_shape: tuple[int, ...],
    ) -> None:
        self._definition, self._output_shape = definition, output_shape
        self._make_trunk, self._trunk = make_trunk, make_trunk()
        self._threads = lent_threads()
        self._trunks_of_threads = [self._trunk]  # each thread needs buffers of its own
        self._lock, self._passes, self._needs_backward = threading.Lock(), 0, False
        self._kept_pass = -1  # the forward pass whose activations the trunk holds
        self._custom_gradient = CustomGradients()

    def release(self) -> None:
        """Let go of the buffers and the graph. TensorFlow never frees a graph's Python objects."""
        self._custom_gradient.unregister()
        vars(self).clear()

    def __call__(self, frames: tf.Tensor, weights: tf.Tensor, keys: tf.Tensor | None) -> tf.Tensor:
        optional, takes_features = [] if keys is None else [keys], self._trunk.takes_features

        @self._custom_gradient
        def forward(frames: tf.Tensor, weights: tf.Tensor) -> tuple[tf.Tensor, Any]:
            inputs = [frames, weights, *optional]
            output, number = tf.numpy_function(
                self._forward, inputs, [tf.float32, tf.int64], stateful=False
            )
            output.set_shape([frames.shape[0], *self._output_shape])

            @self._custom_gradient
            def backward(
                frames: tf.Tensor, weights: tf.Tensor, upstream: tf.Tensor
            ) -> tuple[list[tf.Tensor], Any]:
                arguments = [number, upstream, frames, weights, *optional]
                sources = [frames, weights] if takes_features else [weights]
                dtypes = [tf.float32] * len(sources)
                found = tf.numpy_function(self._backward, arguments, dtypes, stateful=False)
                found = tf.nest.flatten(found)  # a list of one may come back as its element
                for gradient, source in zip(found, sources, strict=True):
                    gradient.set_shape(source.shape)
                return found, lambda *outer: self._second_derivatives(
                    frames, weights, upstream, outer
                )

            def gradients(upstream: tf.Tensor) -> Sequence[tf.Tensor | None]:
                self._needs_backward = True  # in a graph, this is known before anything runs
                if takes_features:
                    return tuple(backward(frames, weights, upstream))
                # TensorFlow drops the frames' gradient from the graph unless something reads it.
                of_frames = (
                    self._by_definition(frames, weights, upstream)[0]
                    if frames.dtype.is_floating
                    else None
                )
                return of_frames, *backward(frames, weights, upstream)

            return output, gradients

        return forward(frames, weights)

    def _forward(
        self, frames: Array, weights: Array, keys: Array | None = None
    ) -> tuple[Array, Any]:
        with self._lock:
            self._passes += 1
            if self._needs_backward:
                self._kept_pass = self._passes
                output = self._trunk.forward(frames, weights, keys, keep=True)
            else:
                output = self._forward_in_shares(frames, weights, keys)
            return output, np.int64(self._passes)

    def _forward_in_shares(self, frames: Array, weights: Array, keys: Array | None) -> Array:
        if not self._threads or self._threads.count == 1:
            return self._trunk.forward(frames, weights, keys, keep=False)
        trunks, shares = self._trunks_of_threads, self._threads.shares_of(len(frames))
        trunks += [self._make_trunk() for _ in shares[len(trunks) :]]

        def forward(trunk: NativeTrunk, share: slice) -> Array:
            own_keys = None if keys is None else keys[share]
            return trunk.forward(frames[share], weights, own_keys, keep=False)

        pairs = zip(trunks, shares, strict=False)
        return self._threads.concatenate([partial(forward, *pair) for pair in pairs])

    def _backward(
        self, number: int, upstream: Array, frames: Array, weights: Array, keys: Array | None = None
    ) -> list[Array]:
        with self._lock:
            if self._kept_pass != number:  # the forward pass was eager, or has run again since
                self._kept_pass = -1
                self._trunk.forward(frames, weights, keys, keep=True)
            return self._trunk.backward(frames, upstream)

    def _by_definition(self, frames: tf.Tensor, weights: tf.Tensor, upstream: tf.Tensor) -> Any:
        """Return the gradients of the frames and of the weights, computed by TensorFlow."""
        frames = tf.cast(frames, tf.float32)
        with tf.GradientTape() as tape:
            tape.watch([frames, weights])
            output = self._definition(frames, weights)
        return tape.gradient(output, [frames, weights], upstream)

    def _second_derivatives(
        self, frames: tf.Tensor, weights: tf.Tensor, upstream: tf.Tensor, outer: Sequence[tf.Tensor]
    ) -> Any:
        """Differentiate the results of `_backward`, whose own gradients are `outer`."""
        sources = [tf.cast(frames, tf.float32), weights, upstream]
        with tf.GradientTape() as tape:
            tape.watch(sources)
            first = self._by_definition(*sources)[-len(outer) :]
        of_frames, *others = tape.gradient(
            first, sources, list(outer), unconnected_gradients="zero"
        )
        return of_frames if frames.dtype.is_floating else None, *others
