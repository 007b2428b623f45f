"""Train PPO2 on Procgen: `mpiexec -np 4 python -m train_procgen.train`, or alone as one rank."""

import os
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from train_procgen.config import training
from train_procgen.config.algorithm import PPOConfig
from train_procgen.config.environment import EnvConfig
from train_procgen.config.network import NetworkConfig
from train_procgen.config.plan import plan_for_roles
from train_procgen.jobs.launch import launch
from train_procgen.jobs.opening import Opening, open_new, open_run
from train_procgen.parallel.failure import join_job
from train_procgen.parallel.ranks import Comm, Ranks
from train_procgen.parallel.stopping import StopRequest
from train_procgen.parallel.team import Team
from train_procgen.runs.folder import RunFolder
from train_procgen.terminal.command import run_command
from train_procgen.terminal.flags import Flags

if TYPE_CHECKING:
    from train_procgen.library.model import Model

__all__ = ["main", "train_fn"]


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
) -> "Model":
    """Train with the command line's constants, on every rank of `comm` (default: all ranks).

    The first learner's arguments hold for all. Without `log_dir`, a new folder under logs/ is used.
    """
    team = Team(join_job(comm), 0.0 if is_test_worker else 1.0)
    given = {
        "env_name": env_name,
        "num_envs": num_envs,
        "distribution_mode": distribution_mode,
        "num_levels": num_levels,
        "start_level": start_level,
        "timesteps_per_proc": timesteps_per_proc,
        "log_dir": log_dir,
    }

    def open_on_root(folder: RunFolder | None) -> Opening:
        if folder:
            folder.refuse_to_overwrite()
        return open_new(plan_for_roles(given, team.roles), given)

    loop = launch(given, team.world, open_on_root)
    assert loop is not None  # only a resumed run can be complete already

    from train_procgen.library.model import model_around

    return model_around(loop.trainer.agent, loop.record.settings)


def _train(given: dict[str, Any], world: Ranks) -> None:
    stop = StopRequest(world)
    launch(given, world, lambda folder: open_run(given, world.size, folder), stop)


def main(argv: Sequence[str] | None = None) -> None:
    flags = Flags(
        "train",
        "Train PPO2 on Procgen, alone or under mpiexec. Exit codes: 0 done, 1 failed, 2 bad input, "
        "75 stopped and saved (go on with --resume).",
    )
    for group in (
        EnvConfig,
        training.ExperimentConfig,
        training.FolderConfig,
        PPOConfig,
        NetworkConfig,
        training.CurriculumConfig,
        training.ValidationConfig,
        training.ComputeConfig,
    ):
        flags.add_group(group)
    run_command(flags, _train, argv)


if __name__ == "__main__":
    main()
