"""Records a video of a stored agent."""

import math
from dataclasses import replace
from pathlib import Path

from train_procgen.config.games import FRAMES_PER_SECOND
from train_procgen.config.rendering import RenderConfig
from train_procgen.evaluation.levels import LevelSet, plan_episodes
from train_procgen.evaluation.video import record_video
from train_procgen.jobs.stage import Stage
from train_procgen.jobs.subjects import Subject
from train_procgen.runs.files import replacing
from train_procgen.terminal.screen import progress_bar, say


def film(stage: Stage, subject: Subject, config: RenderConfig) -> None:
    env = subject.env if config.level is None else subject.env.on_levels(config.level, 1)
    count = config.episodes * math.prod(config.cells)
    tasks = plan_episodes(LevelSet("chosen", env), count, stage.config.seed)
    agent, frames = stage.agent_of(subject), 0
    with replacing(Path(config.output)) as scratch, progress_bar("frames", None) as advance:

        def count_frame() -> None:
            nonlocal frames
            frames += 1
            advance(frames, "")

        episodes = record_video(
            agent,
            tasks,
            config,
            scratch,
            deterministic=stage.config.deterministic,
            poll=count_frame,
        )
    for episode in episodes:
        say(
            f"{replace(env, env_name=episode.game).title}, level {episode.level}: return "
            f"{episode.total:g} in {episode.length} steps{', won' if episode.won else ''}"
        )
    say(f"wrote {config.output}: {frames} frames, {frames / FRAMES_PER_SECOND:.1f} seconds")
