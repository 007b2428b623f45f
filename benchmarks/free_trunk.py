"""A trunk of negligible cost, so that what is left of a run's time is the host's."""

from typing import Any

from train_procgen.runtime.backend import tf


def trunk() -> Any:
    layers = tf.keras.layers
    one_pixel = layers.Cropping2D(((0, 63), (0, 63)))
    return tf.keras.Sequential([one_pixel, layers.Rescaling(1 / 255), layers.Flatten()])
