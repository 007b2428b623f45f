"""Score stored agents on their training levels and on unseen ones, and report the gap."""

from collections.abc import Sequence
from typing import Any

from train_procgen.config.scoring import EvaluateConfig
from train_procgen.jobs.subjects import open_subjects
from train_procgen.parallel.ranks import Ranks
from train_procgen.terminal.command import run_command
from train_procgen.terminal.flags import playing_flags

__all__ = ["main"]


def _evaluate(given: dict[str, Any], world: Ranks) -> None:
    config = EvaluateConfig.pick(given)
    outputs = {"json": config.json, "csv": config.csv}
    subjects = world.from_root(lambda: open_subjects(given, outputs))

    from train_procgen.jobs.evaluating import evaluate
    from train_procgen.jobs.stage import Stage

    evaluate(Stage(given, world), subjects, config)


def main(argv: Sequence[str] | None = None) -> None:
    about = f"{__doc__} --num_levels and --start_level choose one range instead."
    run_command(playing_flags("evaluate", about, EvaluateConfig), _evaluate, argv)


if __name__ == "__main__":
    main()
