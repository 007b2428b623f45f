"""Record a video of a stored agent, as MP4 or GIF. No display is needed."""

from collections.abc import Sequence
from typing import Any

from train_procgen.config.rendering import RenderConfig
from train_procgen.envs.making import spaces_of_game
from train_procgen.errors import UsageError
from train_procgen.jobs.subjects import open_subjects
from train_procgen.parallel.ranks import Ranks
from train_procgen.terminal.command import run_command
from train_procgen.terminal.flags import playing_flags

__all__ = ["main"]


def _render(given: dict[str, Any], world: Ranks) -> None:
    config = RenderConfig.pick(given)
    if len(given["paths"]) > 1:
        raise UsageError(f"a video shows one run folder or checkpoint, not {len(given['paths'])}")
    if given.get("checkpoint") == "all":
        raise UsageError("--checkpoint all is not allowed for one video: use latest or best")
    if config.level is not None and given.keys() & {"start_level", "num_levels"}:
        raise UsageError(
            f"--level {config.level} is not allowed with --start_level or --num_levels"
        )
    [subject] = world.from_root(lambda: open_subjects(given, {"output": config.output}))
    world.from_root(lambda: spaces_of_game(subject.env, filmed=True))
    if world.is_root:
        from train_procgen.jobs.filming import film
        from train_procgen.jobs.stage import Stage

        film(Stage(given, Ranks.alone()), subject, config)
    world.broadcast(None)  # the other ranks sleep here; on their way out they would spin


def main(argv: Sequence[str] | None = None) -> None:
    run_command(playing_flags("render", str(__doc__), RenderConfig, several=False), _render, argv)


if __name__ == "__main__":
    main()
