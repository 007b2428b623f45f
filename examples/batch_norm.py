"""IMPALA with batch normalization after each convolution: --network batch_norm:trunk"""

import keras
from keras import layers


def convolution(x, depth):
    x = layers.Conv2D(depth, 3, padding="same", use_bias=False)(x)
    return layers.BatchNormalization(momentum=0.9)(x)  # an update has only 24 optimizer steps


def trunk():
    frames = keras.Input((64, 64, 3))
    x = layers.Rescaling(1 / 255)(frames)
    for depth in (16, 32, 32):
        x = layers.MaxPool2D(3, strides=2, padding="same")(convolution(x, depth))
        for _ in range(2):
            hidden = convolution(layers.ReLU()(x), depth)
            x = x + convolution(layers.ReLU()(hidden), depth)
    x = layers.Flatten()(layers.ReLU()(x))
    return keras.Model(frames, layers.Dense(256, activation="relu")(x))


# Batch normalization needs training mode, so force it even under --training_mode false.
trunk.training_mode = True
