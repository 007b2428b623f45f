"""Write a dataset of whole episodes that stored agents play, by default on their own levels."""

from collections.abc import Sequence

from train_procgen.cli.command import run_command
from train_procgen.cli.evaluate import evaluation_flags, run_collect
from train_procgen.settings.evaluation import CollectConfig


def main(argv: Sequence[str] | None = None) -> None:
    about = f"{__doc__} Run the same command again to continue."
    run_command(evaluation_flags("collect", about, CollectConfig), run_collect, argv)


if __name__ == "__main__":
    main()
