"""Train PPO2 on Procgen: `mpiexec -np 4 python -m train_procgen.train`, or alone as one rank."""

from collections.abc import Sequence
from typing import Any

import psutil

from train_procgen.cli.command import run_command
from train_procgen.cli.flags import Flags
from train_procgen.cli.updates import showing_updates
from train_procgen.compat.learn import train_fn
from train_procgen.runtime.ranks import Ranks
from train_procgen.runtime.stopping import StopRequest
from train_procgen.settings import training
from train_procgen.settings.environment import EnvConfig
from train_procgen.settings.network import NetworkConfig
from train_procgen.settings.options import Fields
from train_procgen.settings.resolve import built_in_options
from train_procgen.storage.settings_file import layers_of
from train_procgen.training.launch import launch

__all__ = ["main", "train_fn"]


_GROUPS = (
    *(training.FileConfig, EnvConfig, training.ExperimentConfig, training.FolderConfig),
    *(training.MethodConfig, training.UpdateConfig, training.LossConfig, NetworkConfig),
    *(training.CurriculumConfig, training.ValidationConfig, training.ComputeConfig),
)


def train_flags() -> Flags:
    flags = Flags(
        "train",
        "Train on Procgen, alone or under mpiexec. Exit codes: 0 done, 1 failed, 2 bad input, "
        "75 stopped and saved (continue with --resume).",
    )
    for group in _GROUPS:
        flags.add_group(group)
    options, groups = built_in_options(), dict[str, Fields]()
    for fields in options.values():
        for name, field in fields.items():  # a subclass shares its base's options
            owners = " or ".join(owner for owner in options if name in options[owner])
            groups.setdefault(owners, {})[name] = field
    for owners, fields in groups.items():
        flags.add_options(f"With --algorithm {owners}", fields.values())
    return flags


def run_train(given: dict[str, Any], world: Ranks) -> None:
    stop = StopRequest(world, since=psutil.Process().create_time())
    stop.take_signals()  # and keep them, so that a second signal cannot cut the exit short
    launch(layers_of(given), world, showing_updates, stop=stop)


def main(argv: Sequence[str] | None = None) -> None:
    run_command(train_flags(), run_train, argv)


if __name__ == "__main__":
    main()
