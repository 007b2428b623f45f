"""The one place that imports TensorFlow.

`tf` loads it on first use, which takes seconds. So any module can be imported, and any flag
refused, before that. Some of TensorFlow's settings must be in the environment before it loads.
"""

import os
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from typing import TYPE_CHECKING, Any

__all__ = ["load_tensorflow", "quietly", "tf"]

if "tensorflow" in sys.modules and "TF_ENABLE_ONEDNN_OPTS" not in os.environ:
    warnings.warn(
        "TensorFlow was imported before train_procgen could switch oneDNN on, which on some CPUs "
        "halves the speed. Import from train_procgen first, or set TF_ENABLE_ONEDNN_OPTS=1.",
        stacklevel=1,
    )
os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "1")  # TensorFlow's default depends on the CPU
os.environ.setdefault("TF_FORCE_GPU_ALLOW_GROWTH", "true")  # lets ranks share a GPU
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")


@contextmanager
def quietly() -> Iterator[None]:
    """Discard standard error, which TensorFlow and gym write notices to as they load."""
    with suppress(OSError):
        sys.stderr.flush()
    saved = os.dup(2)
    with open(os.devnull, "w") as nowhere:
        os.dup2(nowhere.fileno(), 2)
        try:
            yield
        finally:
            os.dup2(saved, 2)
            os.close(saved)


@cache
def load_tensorflow() -> Any:
    # TensorFlow imports Keras if it can, and Keras imports much of SciPy. Those seconds are saved
    # by hiding Keras here. It still loads when a user's network first needs it.
    is_hidden = sys.modules.setdefault("keras", None) is None  # type: ignore[arg-type]
    try:
        with quietly():
            import tensorflow
    finally:
        if is_hidden:
            del sys.modules["keras"]
    return tensorflow


class _LazyTensorFlow:
    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):  # introspection should not load it
            raise AttributeError(name)
        return vars(self).setdefault(name, getattr(load_tensorflow(), name))


if TYPE_CHECKING:
    import tensorflow as tf
else:
    tf = _LazyTensorFlow()
