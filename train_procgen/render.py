"""Record a video of a stored agent, as MP4, GIF or PNG frames. No display is needed."""

from collections.abc import Sequence
from typing import Any

from train_procgen.cli.command import run_command
from train_procgen.cli.flags import evaluation_flags
from train_procgen.envs.factory import spaces_of
from train_procgen.errors import UsageError
from train_procgen.evaluation.evaluator import Evaluator
from train_procgen.evaluation.targets import open_targets
from train_procgen.evaluation.video import render
from train_procgen.runtime.ranks import Ranks
from train_procgen.settings.evaluation import RenderConfig
from train_procgen.storage.outputs import require_empty

__all__ = ["main"]


def _render(given: dict[str, Any], world: Ranks) -> None:
    config = RenderConfig.pick(given)
    if len(given["paths"]) > 1:
        raise UsageError(f"a video shows one run folder or checkpoint, not {len(given['paths'])}")
    if given.get("checkpoint") == "all":
        raise UsageError("--checkpoint all is not allowed for one video: use latest or best")
    if folder := config.frames:
        world.from_root(lambda: require_empty("frames", folder))
    has_video = "output" in given or not config.frames
    outputs = {"output": config.output if has_video else None}
    target, *others = world.from_root(lambda: open_targets(given, outputs))
    if others:
        raise UsageError(f"a video shows one run, and {given['paths'][0]} holds several")
    if given.keys() & {"start_level", "num_levels"}:
        for level in (level for level in config.chosen_levels if level not in target.env.levels):
            raise UsageError(f"--level {level} is not among --start_level and --num_levels")
    world.from_root(lambda: spaces_of(target.env, render=True))
    if world.is_root:
        render(Evaluator(given, Ranks.alone()), target, config, has_video=has_video)
    world.broadcast(None)  # the other ranks sleep here; in MPI's shutdown they would busy-wait


def main(argv: Sequence[str] | None = None) -> None:
    run_command(
        evaluation_flags("render", str(__doc__), RenderConfig, several=False), _render, argv
    )


if __name__ == "__main__":
    main()
