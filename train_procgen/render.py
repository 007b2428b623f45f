"""Record a video of a stored agent, as MP4, GIF or PNG frames. No display is needed."""

from collections.abc import Sequence

from train_procgen.cli.command import run_command
from train_procgen.cli.evaluate import evaluation_flags, run_render
from train_procgen.settings.evaluation import RenderConfig


def main(argv: Sequence[str] | None = None) -> None:
    flags = evaluation_flags("render", str(__doc__), RenderConfig)
    run_command(flags, run_render, argv)


if __name__ == "__main__":
    main()
