"""Score a stored agent with dropout off, on, and averaged over masks, on the same levels."""

from collections.abc import Sequence

from train_procgen.cli.command import run_command
from train_procgen.cli.evaluate import evaluation_flags, run_dropout
from train_procgen.settings.evaluation import DropoutConfig


def main(argv: Sequence[str] | None = None) -> None:
    about = f"{__doc__} By default, these are the 100 levels from seed 2000."
    run_command(evaluation_flags("dropout", about, DropoutConfig), run_dropout, argv)


if __name__ == "__main__":
    main()
