"""The one place that imports TensorFlow.

`tf` loads it on first use, which takes seconds. So any module can be imported, and any flag
refused, before that. Some of TensorFlow's settings must be in the environment before it loads.
"""

import gc
import os
import sys
import warnings
from collections.abc import Callable, Sequence
from functools import cache
from typing import TYPE_CHECKING, Any

from train_procgen.runtime import cuda
from train_procgen.silence import quietly

__all__ = ["lean_call", "load_tensorflow", "tf"]

if "tensorflow" in sys.modules and "TF_ENABLE_ONEDNN_OPTS" not in os.environ:
    warnings.warn(
        "TensorFlow was imported before train_procgen could switch oneDNN on, which on some CPUs "
        "halves the speed. Import from train_procgen first, or set TF_ENABLE_ONEDNN_OPTS=1.",
        stacklevel=1,
    )
os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "1")  # TensorFlow's default depends on the CPU
os.environ.setdefault("TF_FORCE_GPU_ALLOW_GROWTH", "true")  # lets ranks share a GPU
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
cuda.prepare()  # now, as a user's module may start TensorFlow before we do


@cache
def load_tensorflow() -> Any:
    # TensorFlow imports Keras if it can, and Keras imports much of SciPy. Those seconds are saved
    # by hiding Keras here. It still loads when a user's network first needs it.
    is_hidden = sys.modules.setdefault("keras", None) is None  # type: ignore[arg-type]
    was_collecting = gc.isenabled()
    gc.disable()  # the import makes no garbage, and searching it for some takes a fifth of its time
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
    """Call a concrete function of one result, on arrays, tensors and variables that fit it.

    TensorFlow's public call checks and converts its arguments for longer than a GPU needs to act.
    These internals are those of the one minor version that we depend on.
    """
    from tensorflow.python.eager.context import context
    from tensorflow.python.framework.constant_op import convert_to_eager_tensor

    eager, name, captured = context(), traced.name, traced.captured_inputs

    def call(values: Sequence[Any], _keep_alive: Any = traced) -> Any:
        tensors = [
            value.handle if hasattr(value, "handle") else convert_to_eager_tensor(value, eager)
            for value in values
        ]
        return eager.call_function(name, tensors + captured, 1)[0]

    return call


class _LazyTensorFlow:
    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):  # introspection should not load it
            raise AttributeError(name)
        return vars(self).setdefault(name, getattr(load_tensorflow(), name))


if TYPE_CHECKING:
    import tensorflow as tf
else:
    tf = _LazyTensorFlow()
