"""PPO2 with an IMPALA network on the Procgen games, in TensorFlow 2, across MPI ranks.

The names below and `train_procgen.train.train_fn` are the public interface; the rest may change.
They are imported on first use, so that importing the package starts neither MPI nor TensorFlow.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from train_procgen.api.learn import learn
    from train_procgen.api.model import Model, load_model
    from train_procgen.api.runner import Runner

__all__ = ["Model", "Runner", "learn", "load_model"]

_MODULES = {"Model": "model", "load_model": "model", "Runner": "runner", "learn": "learn"}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    import_module(f"{__name__}.parallel.backend").load_tensorflow()  # before the caller's Keras
    return getattr(import_module(f"{__name__}.api.{_MODULES[name]}"), name)
