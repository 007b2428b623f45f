"""Train PPO2 on Procgen: `mpiexec -np 4 python -m train_procgen.train`, or alone as one rank."""

import os
from collections.abc import Sequence
from typing import Any

import psutil

from train_procgen.cli.arguments import public
from train_procgen.cli.command import run_command
from train_procgen.cli.flags import Flags
from train_procgen.compat.model import Model, model_around
from train_procgen.methods.assembly import built_in_options
from train_procgen.runtime.failure import join_job
from train_procgen.runtime.ranks import Comm, Ranks
from train_procgen.runtime.stopping import StopRequest
from train_procgen.runtime.workers import WorkerGroup
from train_procgen.settings import training
from train_procgen.settings.algorithm import LossConfig, MethodConfig, UpdateConfig
from train_procgen.settings.environment import EnvConfig
from train_procgen.settings.network import NetworkConfig
from train_procgen.settings.plan import plan_for_roles
from train_procgen.settings.user_code import UserCode
from train_procgen.storage.folder import RunFolder
from train_procgen.storage.settings_file import beneath_flags
from train_procgen.training.launch import launch
from train_procgen.training.start import StartState, start_new, start_or_resume

__all__ = ["main", "train_fn"]


@public()
def train_fn(
    env_name: str,
    num_envs: int,
    distribution_mode: str,
    num_levels: int,
    start_level: int,
    timesteps_per_proc: int,
    is_test_worker: bool = False,
    log_dir: str | os.PathLike[str] | None = None,
    comm: Comm | None = None,
) -> Model:
    """Train with the command line's constants, on every rank of `comm` (default: all ranks).

    The first learner's arguments hold for all. Without `log_dir`, a new folder under logs/ is used.
    """
    workers = WorkerGroup(join_job(comm), 0.0 if is_test_worker else 1.0)
    given = {
        "env_name": env_name,
        "num_envs": num_envs,
        "distribution_mode": distribution_mode,
        "num_levels": num_levels,
        "start_level": start_level,
        "timesteps_per_proc": timesteps_per_proc,
        "log_dir": log_dir,
    }

    code = UserCode(given)

    def settle(folder: RunFolder | None) -> StartState:
        if folder:
            folder.refuse_to_overwrite(advice="")
        return start_new(plan_for_roles(given, workers.roles), code, given)

    trainer = launch(code, workers.world, settle)
    assert trainer is not None  # only a resumed run can be complete already
    return model_around(trainer.agent, trainer.plan.config.as_dict(), code)


def _train(given: dict[str, Any], world: Ranks) -> None:
    code = UserCode(given)
    stop = StopRequest(world, since=psutil.Process().create_time())
    launch(code, world, lambda folder: start_or_resume(code, world.size, folder), stop)


def main(argv: Sequence[str] | None = None) -> None:
    flags = Flags(
        "train",
        "Train on Procgen, alone or under mpiexec. Exit codes: 0 done, 1 failed, 2 bad input, "
        "75 stopped and saved (go on with --resume).",
        complete=lambda typed: beneath_flags(typed, Ranks().size),
    )
    for group in (
        training.FileConfig,
        EnvConfig,
        training.ExperimentConfig,
        training.FolderConfig,
        MethodConfig,
        UpdateConfig,
        LossConfig,
        NetworkConfig,
        training.CurriculumConfig,
        training.ValidationConfig,
        training.ComputeConfig,
    ):
        flags.add_group(group)
    for name, fields in built_in_options().items():
        flags.add_options(f"With --algorithm {name}", fields.values())
    run_command(flags, _train, argv)


if __name__ == "__main__":
    main()
