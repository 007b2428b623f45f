"""PPO2, PPG and DAAC with an IMPALA network on Procgen, in TensorFlow 2, across MPI ranks.

The names below and `train_procgen.train.train_fn` are the public interface; the rest may change.
They are imported on first use, so that importing the package starts neither MPI nor TensorFlow.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from train_procgen.settings.sources import watch_imports

if TYPE_CHECKING:
    from train_procgen.api import (
        collect_dataset,
        evaluate_policy,
        probe_loss,
        read_logs,
        run_experiment,
    )
    from train_procgen.compat.learn import learn
    from train_procgen.compat.model import Model, load_model
    from train_procgen.compat.runner import Runner
    from train_procgen.core.optimizers import Optimizer
    from train_procgen.envs.vec_env import EnvWrapper
    from train_procgen.methods.base import Addon, Algorithm
    from train_procgen.methods.daac import DAAC
    from train_procgen.methods.ppg import PPG
    from train_procgen.methods.ppo2 import PPO2, gae, policy_terms, value_loss
    from train_procgen.networks.impala_stage import ImpalaStage
    from train_procgen.settings.options import part_option as option

watch_imports()

__all__ = [
    "DAAC",
    "PPG",
    "PPO2",
    "Addon",
    "Algorithm",
    "EnvWrapper",
    "ImpalaStage",
    "Model",
    "Optimizer",
    "Runner",
    "collect_dataset",
    "evaluate_policy",
    "gae",
    "learn",
    "load_model",
    "option",
    "policy_terms",
    "probe_loss",
    "read_logs",
    "run_experiment",
    "value_loss",
]

_HOMES = {
    "DAAC": "methods.daac.DAAC",
    "PPG": "methods.ppg.PPG",
    "PPO2": "methods.ppo2.PPO2",
    "Addon": "methods.base.Addon",
    "Algorithm": "methods.base.Algorithm",
    "EnvWrapper": "envs.vec_env.EnvWrapper",
    "ImpalaStage": "networks.impala_stage.ImpalaStage",
    "Model": "compat.model.Model",
    "Optimizer": "core.optimizers.Optimizer",
    "Runner": "compat.runner.Runner",
    "collect_dataset": "api.collect_dataset",
    "evaluate_policy": "api.evaluate_policy",
    "gae": "methods.ppo2.gae",
    "learn": "compat.learn.learn",
    "load_model": "compat.model.load_model",
    "option": "settings.options.part_option",
    "policy_terms": "methods.ppo2.policy_terms",
    "probe_loss": "api.probe_loss",
    "read_logs": "api.read_logs",
    "run_experiment": "api.run_experiment",
    "value_loss": "methods.ppo2.value_loss",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    backend = import_module(f"{__name__}.runtime.backend")  # this switches oneDNN on
    module, _, attribute = _HOMES[name].rpartition(".")
    if module.startswith(("api", "compat")) and name != "read_logs":
        backend.load_tensorflow()  # quietly, before the caller's own import of it
    return getattr(import_module(f"{__name__}.{module}"), attribute)
