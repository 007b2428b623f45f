"""Runs the kernel's stages on NumPy arrays. Checks every shape and dtype before calling C."""

import ctypes
import math
from collections.abc import Sequence

import numpy as np

from train_procgen.arrays import Array
from train_procgen.networks.kernel.library import BLOCK, StageArguments, load, why_unsupported

_IMAGES, _BYTE_FRAMES, _FLOAT_FRAMES, _FEATURES = range(4)  # as in stage.c


class NativeTrunk:
    """IMPALA's convolutional stages, with buffers that are reused from one pass to the next.

    `weights` is always one flat array of each layer's kernel and then its bias. `labels` has the
    dropout labels of each residual block, as [height, width, channel].

    The input is uint8 or float32 frames from 0 to 255. With `takes_features`, it is instead another
    layer's float32 output, whose channels are a multiple of 16. Features are not divided by 255,
    and their gradient is computed too. Frames first go through space-to-depth in squares of `fold`.
    """

    def __init__(
        self,
        library_path: str,
        input_shape: Sequence[int],
        depths: Sequence[int],
        labels: Sequence[Array] = (),
        *,
        takes_features: bool = False,
        fold: int = 1,
    ) -> None:
        if len(input_shape) != 3 or not depths or min(*input_shape, *depths, fold) < 1:
            raise ValueError(f"there is no trunk of depths {depths} on frames of {input_shape}")
        if why := why_unsupported(input_shape, depths, fold):
            raise ValueError(f"the kernel cannot run this trunk: {why}")
        if takes_features and (input_shape[-1] % BLOCK or fold > 1):
            raise ValueError(f"the kernel cannot run a trunk on features of {input_shape}")
        self.takes_features = takes_features
        self._input_shape, self._stages = tuple(input_shape), list[_Stage]()
        height, width = (side // fold for side in input_shape[:2])
        channels = input_shape[2] * fold**2
        for index, depth in enumerate(depths):
            own_labels, is_last = labels[2 * index : 2 * index + 2], index == len(depths) - 1
            shape = height, width, channels
            self._stages.append(_Stage(load(library_path), shape, fold, depth, own_labels, is_last))
            height, width, channels, fold = height // 2, width // 2, depth, 1
        self._ends = np.cumsum([stage.weight_count for stage in self._stages])
        self._has_labels, self._kept = len(labels) == 2 * len(depths), -1

    def forward(self, frames: Array, weights: Array, keys: Array | None, *, keep: bool) -> Array:
        """Return the last stage's output as [frame, height, width, channel], before its ReLU.

        `keep` saves activations for `backward`.
        """
        x, kind = self._checked_input(frames, len(frames))
        weights = _checked("weights", weights, (self._ends[-1],), np.float32)
        if keys is not None:
            keys = _checked("dropout keys", keys, (len(frames), 3), np.int32)
            if not self._has_labels:
                raise ValueError("dropout keys need labels")
        if keep:  # the caller's arrays need not outlive this call
            weights, keys = weights.copy(), None if keys is None else keys.copy()
        for stage, own in zip(self._stages, np.split(weights, self._ends[:-1]), strict=True):
            x, kind = stage.forward(x, kind, own, keys, keep), _IMAGES
        self._kept = len(frames) if keep else -1
        return x

    def backward(self, frames: Array, upstream: Array) -> list[Array]:
        """Return the gradient of the features, if the trunk takes those, and that of the weights.

        `frames` is the input of the last `forward`, and `upstream` the gradient of its result.
        """
        shape = (self._kept, *self._stages[-1].output_shape)
        d_output = _checked("upstream", upstream, shape, np.float32)
        frames, kind = self._checked_input(frames, self._kept)
        self._stages[0].set_input(frames, kind)
        d_features = [_new_array(frames.shape)] if self.takes_features else []
        gradients = _new_array((self._ends[-1],))
        d_between = [stage.d_output(self._kept) for stage in self._stages[:-1]]
        steps = zip(
            self._stages,
            [*d_between, d_output],
            np.split(gradients, self._ends[:-1]),
            [d_features[0] if d_features else None, *d_between],
            strict=True,
        )
        for stage, above, own, below in reversed(list(steps)):
            stage.backward(above, own, below)
        return [*d_features, gradients]

    def _checked_input(self, frames: Array, count: int) -> tuple[Array, int]:
        """Return the input as C can read it, and its kind."""
        shape = (count, *self._input_shape)
        if self.takes_features:
            return _checked("features", frames, shape, np.float32), _FEATURES
        x = _checked("frames", frames, shape, np.uint8, np.float32)
        return x, _BYTE_FRAMES if x.dtype == np.uint8 else _FLOAT_FRAMES


class _Stage:
    """Stages hand images to one another. The output of the last is a plain array."""

    def __init__(
        self,
        library: ctypes.CDLL,
        shape: tuple[int, int, int],
        fold: int,
        depth: int,
        labels: Sequence[Array],
        is_last: bool,
    ) -> None:
        height, width, channels = shape
        self.output_shape = height // 2, width // 2, depth
        self.weight_count = (9 * (channels + 4 * depth) + 5) * depth
        self._image_shape = depth // BLOCK, height // 2 + 2, width // 2 + 2, BLOCK
        self._library, self._buffers = library, dict[str, Array]()
        self._arguments = StageArguments(
            0, height, width, channels, fold=fold, depth=depth, has_plain_output=is_last
        )
        for index, block in enumerate(labels):
            images = self._images(f"labels {index}", 1).view(np.int32)
            checked = _checked("labels", block, self.output_shape, np.int32)
            _interior(images)[:] = checked.reshape(*checked.shape[:2], -1, BLOCK)
            self._arguments.dropout_labels[index] = images.ctypes.data

    def forward(self, x: Array, kind: int, weights: Array, keys: Array | None, keep: bool) -> Array:
        arguments, library = self._arguments, self._library
        self.set_input(x, kind)
        self._referenced = weights, keys  # keep these alive: the struct holds only pointers
        arguments.frames, arguments.keeps_saved, arguments.weights = (
            len(x),
            keep,
            weights.ctypes.data,
        )
        arguments.dropout_keys = None if keys is None else keys.ctypes.data
        arguments.saved = self._zeros("saved", library.saved_size(arguments)).ctypes.data
        arguments.scratch = self._zeros("scratch", library.scratch_size(arguments)).ctypes.data
        if arguments.has_plain_output:
            output = _new_array((len(x), *self.output_shape))
        else:
            output = self._images("output", len(x))
        library.stage_forward(arguments, output.ctypes.data)
        return output

    def set_input(self, x: Array, kind: int) -> None:
        """The caller keeps `x` alive until the pass that reads it has ended."""
        self._arguments.input, self._arguments.input_kind = x.ctypes.data, kind

    def backward(self, d_output: Array, gradients: Array, d_input: Array | None) -> None:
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
            self._buffers[name] = _aligned(np.zeros(floats + BLOCK, np.float32))
        return self._buffers[name][:floats]


def _new_array(shape: tuple[int, ...]) -> Array:
    """An array for a result. It starts on a cache line, or TensorFlow would copy it."""
    floats = math.prod(shape)
    return _aligned(np.empty(floats + BLOCK, np.float32))[:floats].reshape(shape)


def _aligned(memory: Array) -> Array:
    """The part of a flat float32 array from its first cache line on."""
    return memory[-memory.ctypes.data % 64 // 4 :]


def _interior(images: Array) -> Array:
    """A view of images without their borders, as [frame, height, width, block, BLOCK]."""
    return images[:, :, 1:-1, 1:-1].transpose(0, 2, 3, 1, 4)


def _checked(name: str, array: Array, shape: tuple[int, ...], *dtypes: type) -> Array:
    if array.shape != shape or array.dtype not in dtypes:
        wanted = " or ".join(np.dtype(dtype).name for dtype in dtypes)
        raise ValueError(f"{name} must be {wanted} of {shape}, not {array.dtype} of {array.shape}")
    return np.require(array, requirements=("C", "A"))
