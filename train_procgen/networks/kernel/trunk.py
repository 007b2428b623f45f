"""Runs the kernel's stages on NumPy arrays. Checks every shape and dtype before calling C."""

import ctypes
import math
from collections.abc import Sequence

import numpy as np

from train_procgen.arrays import Array
from train_procgen.networks.kernel.library import BLOCK, StageArguments, load, why_unsupported

_IMAGES, _BYTE_FRAMES, _FLOAT_FRAMES = range(3)  # as in stage.c


class NativeTrunk:
    """IMPALA's convolutional stages, with buffers that are reused from one pass to the next.

    `weights` is always one flat array of each layer's kernel and then its bias. `labels` has the
    dropout labels of each residual block, as [height, width, channel].
    """

    def __init__(
        self,
        library_path: str,
        input_shape: Sequence[int],
        depths: Sequence[int],
        labels: Sequence[Array] = (),
    ) -> None:
        if len(input_shape) != 3 or not depths or min(*input_shape, *depths) < 1:
            raise ValueError(f"there is no trunk of depths {depths} on frames of {input_shape}")
        if why := why_unsupported(input_shape, depths):
            raise ValueError(f"the kernel cannot run this trunk: {why}")
        self._input_shape, self._stages = tuple(input_shape), list[_Stage]()
        height, width, channels = input_shape
        for index, depth in enumerate(depths):
            own_labels = labels[2 * index : 2 * index + 2]
            self._stages.append(
                _Stage(load(library_path), (height, width, channels), depth, own_labels)
            )
            height, width, channels = height // 2, width // 2, depth
        self._ends = np.cumsum([stage.weight_count for stage in self._stages])
        self._has_labels, self._kept = len(labels) == 2 * len(depths), 0

    def forward(self, frames: Array, weights: Array, keys: Array | None, *, keep: bool) -> Array:
        """Return the last stage's output as [frame, height, width, channel], before its ReLU.

        `frames` are uint8 or float32, from 0 to 255. `keep` saves activations for `backward`.
        """
        x = _checked("frames", frames, (len(frames), *self._input_shape), np.uint8, np.float32)
        weights = _checked("weights", weights, (self._ends[-1],), np.float32)
        if keys is not None:
            keys = _checked("dropout keys", keys, (len(frames), 3), np.int32)
            if not self._has_labels:
                raise ValueError("dropout keys need labels")
        if keep:  # the caller's arrays need not outlive this call
            x, weights, keys = x.copy(), weights.copy(), None if keys is None else keys.copy()
        kind = _BYTE_FRAMES if x.dtype == np.uint8 else _FLOAT_FRAMES
        for stage, own in zip(self._stages, np.split(weights, self._ends[:-1]), strict=True):
            x, kind = stage.forward(x, kind, own, keys, keep), _IMAGES
        self._kept = len(frames) if keep else -1
        return _interior(x).reshape(len(frames), *self._stages[-1].output_shape).copy()

    def backward(self, upstream: Array) -> Array:
        """Return the gradient of the weights, given the gradient of the last `forward`'s result."""
        shape = (self._kept, *self._stages[-1].output_shape)
        interior = _interior(self._stages[-1].d_output(max(self._kept, 0)))
        interior[:] = _checked("upstream", upstream, shape, np.float32).reshape(interior.shape)
        gradients = np.empty(self._ends[-1], np.float32)
        parts, below = np.split(gradients, self._ends[:-1]), [None, *self._stages[:-1]]
        for stage, own, former in reversed(list(zip(self._stages, parts, below, strict=True))):
            stage.backward(own, former.d_output(self._kept) if former else None)
        return gradients


class _Stage:
    def __init__(
        self, library: ctypes.CDLL, shape: tuple[int, int, int], depth: int, labels: Sequence[Array]
    ) -> None:
        height, width, channels = shape
        self.output_shape = height // 2, width // 2, depth
        self.weight_count = (9 * (channels + 4 * depth) + 5) * depth
        self._image_shape = depth // BLOCK, height // 2 + 2, width // 2 + 2, BLOCK
        self._library, self._buffers = library, dict[str, Array]()
        self._arguments = StageArguments(0, height, width, channels, depth=depth)
        for index, block in enumerate(labels):
            images = self._images(f"labels {index}", 1).view(np.int32)
            checked = _checked("labels", block, self.output_shape, np.int32)
            _interior(images)[:] = checked.reshape(*checked.shape[:2], -1, BLOCK)
            self._arguments.dropout_labels[index] = images.ctypes.data

    def forward(self, x: Array, kind: int, weights: Array, keys: Array | None, keep: bool) -> Array:
        arguments, library = self._arguments, self._library
        self._referenced = x, weights, keys  # keep these alive: the struct holds only pointers
        arguments.frames, arguments.input_kind, arguments.keeps_saved = len(x), kind, keep
        arguments.input, arguments.weights = x.ctypes.data, weights.ctypes.data
        arguments.dropout_keys = None if keys is None else keys.ctypes.data
        arguments.saved = self._zeros("saved", library.saved_size(arguments)).ctypes.data
        arguments.scratch = self._zeros("scratch", library.scratch_size(arguments)).ctypes.data
        output = self._images("output", len(x))
        library.stage_forward(arguments, output.ctypes.data)
        return output

    def backward(self, gradients: Array, d_input: Array | None) -> None:
        d_output = self.d_output(self._arguments.frames)
        pointers = (None if a is None else a.ctypes.data for a in (d_output, gradients, d_input))
        self._library.stage_backward(self._arguments, *pointers)

    def d_output(self, frames: int) -> Array:
        return self._images("d_output", frames)

    def _images(self, name: str, frames: int) -> Array:
        """A buffer in the layout of images.h. Its borders are zero."""
        shape = (frames, *self._image_shape)
        return self._zeros(name, math.prod(shape)).reshape(shape)

    def _zeros(self, name: str, floats: int) -> Array:
        """A buffer that starts on a cache line, is zero at first, and is reused from then on."""
        if name not in self._buffers or len(self._buffers[name]) < floats:
            memory = np.zeros(floats + BLOCK, np.float32)
            self._buffers[name] = memory[-memory.ctypes.data % 64 // 4 :]
        return self._buffers[name][:floats]


def _interior(images: Array) -> Array:
    """A view of images without their borders, as [frame, height, width, block, BLOCK]."""
    return images[:, :, 1:-1, 1:-1].transpose(0, 2, 3, 1, 4)


def _checked(name: str, array: Array, shape: tuple[int, ...], *dtypes: type) -> Array:
    if array.shape != shape or array.dtype not in dtypes:
        wanted = " or ".join(np.dtype(dtype).name for dtype in dtypes)
        raise ValueError(f"{name} must be {wanted} of {shape}, not {array.dtype} of {array.shape}")
    return np.require(array, requirements=("C", "A"))
