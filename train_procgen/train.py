"""Train PPO2 on Procgen: `mpiexec -np 4 python -m train_procgen.train`, or alone as one rank."""

from collections.abc import Sequence

from train_procgen.cli.command import run_command
from train_procgen.cli.train import run_train, train_flags
from train_procgen.compat.learn import train_fn

__all__ = ["main", "train_fn"]


def main(argv: Sequence[str] | None = None) -> None:
    run_command(train_flags(), run_train, argv)


if __name__ == "__main__":
    main()
