"""PPO2, PPG and DAAC with an IMPALA network on Procgen, in TensorFlow 2, across MPI ranks.

The names in `__init__.pyi` and `train_procgen.train.train_fn` are the public interface; the rest
may change. They are imported on first use, so that importing the package starts neither MPI nor
TensorFlow.
"""

from importlib import import_module
from typing import Any

import lazy_loader

from train_procgen.settings.sources import watch_imports

watch_imports()
_load, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
_TRAIN_OR_PLAY = ("train_procgen.api", "train_procgen.compat")


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    backend = import_module(f"{__name__}.runtime.backend")  # this switches oneDNN on
    if (found := _load(name)).__module__.startswith(_TRAIN_OR_PLAY) and name != "read_logs":
        backend.load_tensorflow()  # quietly, before the caller's own import of it
    return found
