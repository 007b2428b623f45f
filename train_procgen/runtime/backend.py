"""The one place that imports TensorFlow.

Loading TensorFlow takes seconds, so `tf` loads it on first use. Any module can be imported, and a
bad flag refused, without that wait. This module also sets the environment variables that
TensorFlow reads when it loads.
"""

import gc
import os
import sys
import warnings
from collections.abc import Callable, Sequence
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

import numpy as np

from train_procgen.runtime import cuda
from train_procgen.silence import quietly

__all__ = ["CustomGradients", "lean_call", "load_tensorflow", "tf"]

if "tensorflow" in sys.modules and "TF_ENABLE_ONEDNN_OPTS" not in os.environ:
    warnings.warn(
        "TensorFlow was imported before train_procgen could enable oneDNN. Without oneDNN, some "
        "CPUs run at half the speed. Import from train_procgen first, or set "
        "TF_ENABLE_ONEDNN_OPTS=1.",
        stacklevel=1,
    )
os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "1")  # TensorFlow's default depends on the CPU
os.environ.setdefault("TF_FORCE_GPU_ALLOW_GROWTH", "true")  # lets ranks share a GPU
# Without a GPU, TensorFlow's errors only say that there is none. With one, they give causes.
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2" if cuda.may_have_gpus() else "3")
if find_spec("jax") and np.__version__.startswith("1."):
    try:  # TensorFlow and Keras import JAX wherever it is, and a recent one crashes with NumPy 1
        with quietly():
            import_module("jax")
    except Exception:
        sys.modules["jax"] = None  # type: ignore[assignment]
cuda.prepare()  # at import, because a user's module may start TensorFlow before this package does


@cache
def load_tensorflow() -> Any:
    # TensorFlow imports Keras if it can, and Keras imports much of SciPy. Hiding Keras here saves
    # those seconds. Keras still loads when a user's network first needs it.
    is_hidden = sys.modules.setdefault("keras", None) is None  # type: ignore[arg-type]
    was_collecting = gc.isenabled()
    gc.disable()  # the import makes no garbage, yet the collector would take a fifth of its time
    try:
        with quietly():
            import tensorflow
    finally:
        if was_collecting:
            gc.enable()
        if is_hidden:
            del sys.modules["keras"]
    return tensorflow


def lean_call(traced: Any) -> Callable[[Sequence[Any]], Any]:
    """Return a fast way to call the concrete function `traced`, and get its first result.

    The caller must pass arrays, tensors and variables that match the function's signature.
    TensorFlow's public call spends longer on checking and converting arguments than a GPU needs to
    act. This function uses TensorFlow's internals instead, so the package pins the minor version.
    """
    from tensorflow.python.eager.context import context
    from tensorflow.python.framework.constant_op import convert_to_eager_tensor

    eager, name, captured = context(), traced.name, traced.captured_inputs
    results = len(traced.outputs)

    def call(values: Sequence[Any], _keep_alive: Any = traced) -> Any:
        tensors = [
            value.handle if hasattr(value, "handle") else convert_to_eager_tensor(value, eager)
            for value in values
        ]
        return eager.call_function(name, tensors + captured, results)[0]

    return call


class CustomGradients:
    """A `tf.custom_gradient` decorator that can be undone.

    In a graph, TensorFlow's own decorator puts the gradient in a global registry, which keeps the
    whole graph in memory until the process ends.
    """

    def __init__(self) -> None:
        from tensorflow.python.framework.ops import _gradient_registry

        self._registry, self._names = _gradient_registry._registry, list[str]()

    def __call__(self, function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*arguments: Any) -> Any:
            result = tf.custom_gradient(function)(*arguments)
            if not tf.executing_eagerly():
                self._names.append(next(reversed(self._registry)))
            return result

        return call

    def unregister(self) -> None:
        for name in self._names:
            del self._registry[name]


class _LazyTensorFlow:
    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):  # introspection should not load TensorFlow
            raise AttributeError(name)
        return vars(self).setdefault(name, getattr(load_tensorflow(), name))


if TYPE_CHECKING:
    import tensorflow as tf
else:
    tf = _LazyTensorFlow()
