"""The categorical action distribution, on the host: its random streams can be saved."""

import numpy as np

from train_procgen.arrays import Array


def log_probabilities(logits: Array) -> Array:
    shifted = logits.astype(np.float64) - logits.max(axis=-1, keepdims=True)
    result: Array = shifted - np.log(np.exp(shifted).sum(axis=-1, keepdims=True))
    return result


def sample(probabilities: Array, uniforms: Array) -> Array:
    """Invert each row's cumulative distribution at that row's number from [0, 1)."""
    actions: Array = (probabilities.cumsum(axis=-1)[:, :-1] <= uniforms[:, None]).sum(axis=-1)
    return actions
