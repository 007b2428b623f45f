"""IMPALA with layer normalization after each stage: --network layer_norm:trunk"""

import keras
import tensorflow as tf
from keras import layers

from train_procgen import ImpalaStage


def mean(x):
    return tf.reduce_mean(x, axis=(1, 2, 3), keepdims=True)


@tf.custom_gradient
def normalize(x):
    """Give each sample's feature map a mean of 0 and a variance of 1, with no learned gain.

    Keras's LayerNormalization works here too, but on a CPU its gradient takes twice as long.
    """
    centred = x - mean(x)
    scale = tf.math.rsqrt(mean(tf.square(centred)) + 1e-5)
    y = centred * scale
    return y, lambda dy: (dy - y * mean(dy * y) - mean(dy)) * scale


def trunk(depths):
    """The run passes `depths`, which is --depths times --width."""
    stages = []
    for depth in depths:
        stages += [ImpalaStage(depth), layers.Lambda(normalize, dtype="float32")]
    dense = [layers.ReLU(), layers.Flatten(), layers.Dense(256, activation="relu")]
    return keras.Sequential([layers.Rescaling(1 / 255), *stages, *dense])
