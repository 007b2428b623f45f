"""Shows the network the last few frames of each game at once."""

import numpy as np

from train_procgen.arrays import Array


def first_stack(frames: Array, depth: int) -> Array:
    """`depth` frames on the last axis, newest last, with zeros from before the episode's start."""
    if depth == 1:
        return frames
    return np.concatenate([np.zeros_like(frames)] * (depth - 1) + [frames], axis=-1)


def next_stack(stack: Array, frames: Array, ended: Array | None = None) -> Array:
    """Where an episode `ended`, `frames` has the next one's first."""
    channels = frames.shape[-1]
    if stack.shape[-1] == channels:
        return frames
    stack = np.concatenate([stack[..., channels:], frames], axis=-1)
    if ended is not None:
        stack[ended, ..., :-channels] = 0
    return stack
