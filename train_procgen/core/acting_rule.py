"""Lets the wrappers around an environment change the logits that actions are drawn from."""

import numpy as np

from train_procgen.arrays import Array
from train_procgen.core.batch import checked_array
from train_procgen.envs.vec_env import EnvWrapper, VecEnv, wrappers_with

SHIFT = "logit_shift"  # a batch's entry: what the add-ons' wrappers added to the policy's logits
RULING_OUT = ". To rule an action out, give it a logit such as -1e9"


class ActingRule:
    """The `logits` hooks of the wrappers around `env`, innermost first. It is false without any.

    The wrappers up to `inner` are the add-ons', and those outside it are the algorithm's.
    """

    def __init__(self, env: VecEnv, inner: VecEnv | None = None) -> None:
        self._addons = wrappers_with("logits", inner or env)[::-1]
        self._algorithms = wrappers_with("logits", env)[::-1][len(self._addons) :]

    def __bool__(self) -> bool:
        return bool(self._addons or self._algorithms)

    def __call__(self, logits: Array) -> tuple[Array, Array | None]:
        """Return the logits to draw from, and the add-ons' shift if any of them has the hook."""
        shifted = _through(self._addons, logits)
        return _through(self._algorithms, shifted), shifted - logits if self._addons else None


def _through(wrappers: list[EnvWrapper], logits: Array) -> Array:
    for wrapper in wrappers:
        whose = f"the result of {type(wrapper).__name__}.logits"
        result = wrapper.logits(logits.copy())
        logits = checked_array(result, logits.shape, np.float32, whose, RULING_OUT)
    return logits
