"""Score stored agents on their training levels and on unseen ones, and report the gap."""

from collections.abc import Sequence
from typing import Any

from train_procgen.cli.command import run_command
from train_procgen.cli.flags import evaluation_flags
from train_procgen.evaluation.evaluator import Evaluator
from train_procgen.evaluation.report import evaluate
from train_procgen.evaluation.targets import open_targets
from train_procgen.runtime.ranks import Ranks
from train_procgen.settings.evaluation import EvaluateConfig
from train_procgen.storage.outputs import require_empty

__all__ = ["main"]


def _evaluate(given: dict[str, Any], world: Ranks) -> None:
    config = EvaluateConfig.pick(given)
    outputs = {"json": config.json, "csv": config.csv}
    if folder := config.trajectories:
        world.from_root(lambda: require_empty("trajectories", folder))
    targets = world.from_root(lambda: open_targets(given, outputs))
    evaluate(Evaluator(given, world), targets, config)


def main(argv: Sequence[str] | None = None) -> None:
    about = f"{__doc__} --num_levels and --start_level choose one range instead."
    run_command(evaluation_flags("evaluate", about, EvaluateConfig), _evaluate, argv)


if __name__ == "__main__":
    main()
