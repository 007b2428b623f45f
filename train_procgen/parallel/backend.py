"""The one place that imports TensorFlow, because some of its settings must be made before."""

import os
import sys
import warnings

from train_procgen.parallel.quiet import quietly

__all__ = ["tf"]

if "tensorflow" in sys.modules and "TF_ENABLE_ONEDNN_OPTS" not in os.environ:
    warnings.warn(
        "TensorFlow was imported before train_procgen could switch oneDNN on, which on some CPUs "
        "halves the speed. Import from train_procgen first, or set TF_ENABLE_ONEDNN_OPTS=1.",
        stacklevel=1,
    )
os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "1")  # TensorFlow's default depends on the CPU
os.environ.setdefault("TF_FORCE_GPU_ALLOW_GROWTH", "true")  # lets ranks share a GPU
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")

# TensorFlow imports Keras if it can, and Keras much of SciPy: seconds that only a user's own
# network needs. Held back here, it still loads when first used.
_held_back = sys.modules.setdefault("keras", None) is None  # type: ignore[arg-type]
try:
    with quietly():
        import tensorflow as tf
finally:
    if _held_back:
        del sys.modules["keras"]
