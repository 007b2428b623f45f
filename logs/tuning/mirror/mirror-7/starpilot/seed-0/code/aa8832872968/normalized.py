"""Impoola with centred frames and normalized pooled features: --network normalized:trunk"""

import keras
from keras import layers

from train_procgen import ImpalaStage


def trunk(depths):
    return keras.Sequential(
        [
            layers.Rescaling(1 / 255, offset=-0.5),
            *map(ImpalaStage, depths),
            layers.ReLU(),
            layers.GlobalAveragePooling2D(),
            layers.LayerNormalization(epsilon=1e-5, center=False, scale=False),
            layers.Dense(256, activation="relu"),
        ]
    )
