"""The user's code of the stored runs in tests/data. Their fingerprints depend on it."""

import keras

RATE = 0.5


def trunk():
    layers = [keras.layers.Dense(units, "tanh", name=f"d{n}") for n, units in enumerate((3, 4))]
    return keras.Sequential([*layers, keras.layers.Dropout(RATE)])
