"""Score stored agents on their training levels and on test levels, and report the gap."""

from collections.abc import Sequence

from train_procgen.cli.command import run_command
from train_procgen.cli.evaluate import evaluation_flags, run_evaluate
from train_procgen.settings.evaluation import EvaluateConfig


def main(argv: Sequence[str] | None = None) -> None:
    about = f"{__doc__} --num_levels and --start_level choose one range of levels instead."
    run_command(evaluation_flags("evaluate", about, EvaluateConfig), run_evaluate, argv)


if __name__ == "__main__":
    main()
