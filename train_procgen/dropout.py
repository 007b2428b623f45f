"""Score a stored agent with dropout off, on, and averaged over masks, on the same levels."""

from collections.abc import Sequence
from typing import Any

from train_procgen.cli.command import run_command
from train_procgen.cli.flags import evaluation_flags
from train_procgen.errors import UsageError
from train_procgen.evaluation.evaluator import Evaluator
from train_procgen.evaluation.mc_dropout import compare_dropout
from train_procgen.evaluation.targets import open_targets
from train_procgen.runtime.ranks import Ranks
from train_procgen.settings.evaluation import DropoutConfig
from train_procgen.settings.network import CONVOLUTIONAL

__all__ = ["main"]

_LEVELS = {"start_level": 2000, "num_levels": 100}  # as the best-known fork of the original plays


def _compare(given: dict[str, Any], world: Ranks) -> None:
    config = DropoutConfig.pick(given)
    outputs = {"json": config.json, "plot": config.plot}
    targets = world.from_root(lambda: open_targets(given, outputs, _LEVELS))
    for target in targets:
        network = target.network
        if network.trunk not in CONVOLUTIONAL or network.continuous:
            raise UsageError(
                f"dropout needs IMPALA's blocks and discrete actions, and {target.run} has a "
                f"{network.trunk} network for {network.spaces}"
            )
    compare_dropout(Evaluator(given, world), targets, config)


def main(argv: Sequence[str] | None = None) -> None:
    about = f"{__doc__} They are the 100 from seed 2000, unless --num_levels or --start_level say."
    run_command(evaluation_flags("dropout", about, DropoutConfig), _compare, argv)


if __name__ == "__main__":
    main()
