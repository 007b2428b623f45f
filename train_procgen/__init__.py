"""PPO2 with an IMPALA network on the Procgen games, in TensorFlow 2, across MPI ranks.

The names below and `train_procgen.train.train_fn` are the public interface; the rest may change.
They are imported on first use, so that a command can refuse a flag without loading TensorFlow.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from train_procgen.library.learning import learn
    from train_procgen.library.loading import load_model
    from train_procgen.library.model import Model
    from train_procgen.library.runner import Runner

__all__ = ["Model", "Runner", "learn", "load_model"]

_HOMES = {"Model": "model", "load_model": "loading", "Runner": "runner", "learn": "learning"}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.library.{_HOMES[name]}"), name)
