"""3x3 convolutions by Winograd's F(4x4, 3x3): 36 multiplications per tile where 144 are usual.

See Lavin and Gray, "Fast Algorithms for Convolutional Neural Networks" (arXiv 1509.09308). A 4x4
tile of output is  A' [(G kernel G') * (B' patch B)] A,  where the patch is the tile of input with
its one-pixel border. The result is the ordinary convolution's, up to rounding.

Activations are [pixel, batch, channel], and pixels are ordered by their place within a tile first
and by tile second. Every transform is then a small matrix times long contiguous rows.
"""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from train_procgen.arrays import Array
from train_procgen.parallel.backend import tf

TILE, PATCH = 4, 6

_POINTS = np.array([0, 1, -1, 0.5, -2])  # and infinity; these round less than the usual ±2


def _evaluation(terms: int) -> Array:
    """Maps a polynomial's coefficients to its values at the points."""
    return np.vstack([np.vander(_POINTS, terms, increasing=True), np.eye(terms)[-1]])


_A = _evaluation(TILE).astype(np.float32)
_B_TRANSPOSED = np.linalg.inv(_evaluation(PATCH)).T.astype(np.float32)
_G_BOTH_SIDES = np.kron(_evaluation(3), _evaluation(3)).astype(np.float32)


class Winograd:
    """A Layout for square float32 images."""

    @staticmethod
    def fits(obs_shape: tuple[int, ...], stages: int) -> bool:
        """Whether every stage's side is a whole number of tiles."""
        return obs_shape[0] == obs_shape[1] and obs_shape[0] % (TILE << stages) == 0

    def enter(self, images: tf.Tensor) -> tf.Tensor:
        """Convert from [batch, height, width, channel] to this layout."""
        _, side, _, channels = images.shape
        pixels = tf.transpose(tf.reshape(images, [-1, side * side, channels]), [1, 0, 2])
        return _permute(pixels, _tiled_order(side))

    def leave(self, x: tf.Tensor) -> tf.Tensor:
        rows = tf.transpose(_untile(x), [1, 0, 2])
        return tf.reshape(rows, [-1, x.shape[0] * x.shape[2]])

    def convolve(self, x: tf.Tensor, kernel: tf.Tensor, bias: tf.Tensor) -> tf.Tensor:
        return tf.nn.bias_add(_convolve(x, kernel), bias)

    def convolve_and_pool(self, x: tf.Tensor, kernel: tf.Tensor, bias: tf.Tensor) -> tf.Tensor:
        side = math.isqrt(x.shape[0])
        # To the pool, the batch is one image with many channels.
        image = tf.reshape(_untile(_convolve(x, kernel)), [1, side, side, -1])
        pooled = tf.nn.max_pool2d(image, 3, 2, "SAME")
        pixels = tf.reshape(pooled, [side * side // 4, -1, kernel.shape[-1]])
        # Adding the bias commutes with the maximum, and here there is a quarter as much to add.
        return tf.nn.bias_add(_permute(pixels, _tiled_order(side // 2)), bias)

    def per_sample(self, values: tf.Tensor) -> tf.Tensor:
        return tf.reshape(values, [1, -1, 1])

    def per_element(self, draw: Callable[[int], Array], like: tf.Tensor) -> Array:
        pixels, _, channels = like.shape
        values = draw(pixels * channels).reshape(pixels, 1, channels)
        result: Array = values[_tiled_order(math.isqrt(pixels))]
        return result


def _convolve(x: tf.Tensor, kernel: tf.Tensor) -> tf.Tensor:
    return tf.custom_gradient(_convolution_and_gradients)(x, kernel)


def _convolution_and_gradients(
    x: tf.Tensor, kernel: tf.Tensor
) -> tuple[tf.Tensor, Callable[..., tf.Tensor]]:
    pixels, _, inputs = x.shape
    outputs = kernel.shape[-1]

    def finish(products: tf.Tensor) -> tf.Tensor:
        return tf.reshape(_transform(_A.T, products), [pixels, -1, products.shape[-1]])

    def gradients(upstream: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        # The input's gradient is the convolution of `upstream` with the mirrored kernel. The
        # kernel's follows from that convolution's own formula, so both use the same patches, and
        # nothing is scattered back into overlapping borders.
        patches = _transformed_patches(upstream)
        mirror = _G_BOTH_SIDES[:, ::-1]
        swapped = tf.reshape(tf.transpose(kernel, [0, 1, 3, 2]), [9, -1])
        mirrored = tf.reshape(tf.matmul(mirror, swapped), [-1, outputs, inputs])
        sums = tf.matmul(_transform(_A, x), patches, transpose_a=True)
        for_kernel = tf.matmul(mirror.T, tf.reshape(sums, [PATCH * PATCH, -1]))
        return finish(tf.matmul(patches, mirrored)), tf.reshape(for_kernel, kernel.shape)

    spread = tf.matmul(_G_BOTH_SIDES, tf.reshape(kernel, [9, -1]))
    products = tf.matmul(_transformed_patches(x), tf.reshape(spread, [-1, inputs, outputs]))
    return finish(products), gradients


def _transformed_patches(x: tf.Tensor) -> tf.Tensor:
    """B' patch B of every tile, as [36, tiles x batch, channel]."""
    side = math.isqrt(x.shape[0])
    rows = np.argsort(_tiled_order(side)).reshape(side, side)
    padded = np.pad(rows, 1, constant_values=side * side)  # the row of zeros added below
    patches = sliding_window_view(padded, (PATCH, PATCH))[::TILE, ::TILE]
    with_zeros = tf.concat([x, tf.zeros_like(x[:1])], 0)
    return _transform(_B_TRANSPOSED, tf.gather(with_zeros, patches.transpose(2, 3, 0, 1).ravel()))


def _transform(matrix: Array, x: tf.Tensor) -> tf.Tensor:
    """matrix . tile . matrix' of every tile, as [place in tile, tiles x batch, channel]."""
    after, before = matrix.shape
    down = tf.matmul(matrix, tf.reshape(x, [before, -1]))
    across = tf.matmul(matrix, tf.reshape(down, [after, before, -1]))
    return tf.reshape(across, [after * after, -1, x.shape[-1]])


def _tiled_order(side: int) -> Array:
    """The row-major index of each pixel in this layout's order."""
    tiles = side // TILE
    return np.arange(side * side).reshape(tiles, TILE, tiles, TILE).transpose(1, 3, 0, 2).ravel()


def _untile(x: tf.Tensor) -> tf.Tensor:
    return _permute(x, np.argsort(_tiled_order(math.isqrt(x.shape[0]))))


def _permute(x: tf.Tensor, order: Array) -> tf.Tensor:
    """A gather whose gradient is the opposite gather, several times faster than a scatter."""

    @tf.custom_gradient
    def permuted(x: tf.Tensor) -> tuple[tf.Tensor, Callable[..., tf.Tensor]]:
        return tf.gather(x, order), lambda upstream: tf.gather(upstream, np.argsort(order))

    return permuted(x)
