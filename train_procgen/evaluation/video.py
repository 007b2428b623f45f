"""Plays episodes at Procgen's full resolution, and records them as a video."""

import logging
import math
import os
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from itertools import chain, count, groupby
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from train_procgen.arrays import Array
from train_procgen.envs.factory import spaces_of
from train_procgen.errors import UsageError
from train_procgen.evaluation.actors import Actor
from train_procgen.evaluation.encoder import encode
from train_procgen.evaluation.episodes import Episode, RunningEpisode
from train_procgen.evaluation.evaluator import Evaluator
from train_procgen.evaluation.levels import LevelSet, Task, plan_episodes
from train_procgen.evaluation.panel import MOST_BARS, Bar, caption_of, draw_cell, draw_panel, fitted
from train_procgen.evaluation.targets import Source, Target
from train_procgen.networks.distributions import log_softmax
from train_procgen.runtime.stopping import Poll, never
from train_procgen.settings.evaluation import RenderConfig
from train_procgen.settings.games import ACTION_NAMES, FRAMES_PER_SECOND
from train_procgen.settings.network import Spaces
from train_procgen.storage.files import make_folder, replacing
from train_procgen.storage.outputs import require_empty

log = logging.getLogger(__name__)
_SIDE, _GRID_SIDE = 512, 1024


class Take(NamedTuple):
    """An episode to record, and the agent that plays it."""

    actor: Actor
    task: Task
    run: str = ""  # names the agent in a video of several


def render(evaluator: Evaluator, sources: Sequence[Source]) -> None:
    """Record what the options describe, and report its episodes. One rank does this alone."""
    given, config = evaluator.given, RenderConfig.pick(evaluator.given)
    if evaluator.config.checkpoint == "all":
        raise UsageError("--checkpoint all is not allowed for one video: use latest or best")
    if config.frames:
        require_empty("frames", config.frames)
    output = config.output if "output" in given or not config.frames else None
    targets = evaluator.open(sources, {"output": output})
    _require_playable(targets, config, given)

    takes, scored = list[Take](), list[bool]()
    for cell, (target, name) in enumerate(zip(targets, _short_names(targets), strict=True)):
        own = config if len(targets) == 1 else _for_one_cell(config, cell)
        tasks, evaluated = _plan(target, own, evaluator.config.seed)
        actor = Actor(evaluator.own_policy(target), evaluator.config, evaluator.addons(target))
        takes += [Take(actor, task, name) for task in tasks]
        scored += [task in evaluated for task in tasks]

    video, counter = replacing(Path(output)) if output else nullcontext(), count(1)
    with video as scratch, evaluator.progress("frames", None) as advance:
        episodes = record_video(takes, config, scratch, lambda: advance(next(counter), ""))
    for take, episode, is_scored in zip(takes, episodes, scored, strict=True):
        how = f" ({'as' if is_scored else 'not'} in evaluate --episodes {config.of_episodes})"
        log.info(
            f"{f'{take.run}: ' if take.run else ''}"
            f"{replace(take.task.env, env_name=episode.game).title}, level {episode.level}: return "
            f"{episode.total:g} in {episode.length} steps{', won' if episode.won else ''}"
            f"{', cut off' if episode.capped else ''}{how if config.chosen_levels else ''}"
        )
    frames, written = next(counter) - 1, " and ".join(filter(None, [output, config.frames]))
    log.info(f"wrote {written}: {frames} frames, {frames / FRAMES_PER_SECOND:.1f} seconds")


def _require_playable(
    targets: Sequence[Target], config: RenderConfig, given: Mapping[str, Any]
) -> None:
    if len(targets) not in (1, math.prod(config.cells)):
        raise UsageError(
            f"a video of {len(targets)} runs needs a --grid of {len(targets)} cells, one for each"
        )
    for target in targets:
        if given.keys() & {"start_level", "num_levels"}:
            for level in config.chosen_levels:
                if level not in target.env.levels:
                    raise UsageError(f"--level {level} is not among --start_level and --num_levels")
        spaces_of(target.env, render=True)  # this refuses an environment that cannot be rendered


def _short_names(targets: Sequence[Target]) -> list[str]:
    """The runs' paths, without the folders that all of them share."""
    paths = [os.path.abspath(target.run) for target in targets]
    shared = os.path.commonpath(paths)
    return [path.removeprefix(shared).lstrip(os.sep) for path in paths]


def _for_one_cell(config: RenderConfig, cell: int) -> RenderConfig:
    """The options of a video of one cell alone, which shows the same episode as that cell."""
    levels = config.chosen_levels
    level = levels[cell % len(levels)] if levels else None
    return replace(config, grid=None, level=level, levels=None)


def _plan(target: Target, config: RenderConfig, seed: int) -> tuple[list[Task], list[Task]]:
    """The episodes to record, and those of them that `evaluate` scores.

    A chosen level gets evaluate's episodes on it, in their order, and then further ones.
    """
    levels, total = config.chosen_levels, config.episodes * math.prod(config.cells)
    if not levels:
        return plan_episodes(LevelSet("chosen", target.env), total, seed), []
    each = config.episodes if len(levels) > 1 else total
    planned = [t for s in target.level_sets for t in plan_episodes(s, config.of_episodes, seed)]
    scored, tasks = [task for task in planned if task.level in levels], list[Task]()
    for level in levels:
        further = plan_episodes(LevelSet("chosen", target.env.on_levels(level, 1)), each, seed)
        tasks += [*(task for task in scored if task.level == level), *further][:each]
    return tasks, scored


def record_video(
    takes: Sequence[Take], config: RenderConfig, path: Path | None, poll: Poll = never
) -> list[Episode]:
    """Return the episodes. Any video goes to `path`, in the format of `config.output`."""
    episodes: list[Episode] = []

    def scene(together: Sequence[Take]) -> Iterator[Array]:
        started = {take.actor.start(take.task, render=True): take for take in together}
        name = "grid" if config.grid else f"{len(episodes):02d}-level-{together[0].task.level}"
        episodes.extend(each.episode for each in started)
        draw = _grid_pictures if config.grid else _episode_pictures
        for step, picture in enumerate(draw(started, config)):
            poll()
            if config.frames:
                _write_png(picture, Path(config.frames, f"{name}-{step:05d}.png"))
            yield picture
        for each in started:
            each.game.close()

    scenes = [takes] if config.grid else [[take] for take in takes]
    pictures = chain.from_iterable(map(scene, scenes))
    if path:
        encode(pictures, path, gif=config.output.lower().endswith(".gif"))
    else:
        deque(pictures, maxlen=0)
    return episodes


def _write_png(picture: Array, path: Path) -> None:
    make_folder(path.parent)
    with replacing(path) as scratch:
        Image.fromarray(picture).save(scratch, "png", compress_level=1)


def _episode_pictures(
    started: Mapping[RunningEpisode, Take], config: RenderConfig
) -> Iterator[Array]:
    """Yield one picture per step of a single episode, with its panel unless `config.plain`."""
    [(running, take)] = started.items()
    values: list[float] = []
    while not running.done:
        logits, value = take.actor.forward([running])
        obs, [action] = running.memory.newest[0], take.actor.choose([running], logits)
        shot = _shoot_and_step(running, action)
        if config.plain:
            yield shot
        else:
            values.append(float(value[0]))
            bars = _bars(running.game.spaces, logits[0], action)
            yield np.hstack([shot, draw_panel(running.episode, obs, values, bars)])


def _grid_pictures(started: Mapping[RunningEpisode, Take], config: RenderConfig) -> Iterator[Array]:
    """Yield one picture per step of all episodes, until the last of them ends."""
    shots: dict[RunningEpisode, Array] = {}
    while running := [each for each in started if not each.done]:
        for actor, group in groupby(running, lambda each: started[each].actor):
            its = list(group)
            for each, action in zip(its, actor.act(its), strict=True):
                shots[each] = _shoot_and_step(each, action)
        yield _grid(shots, started, running, config)


def _shoot_and_step(running: RunningEpisode, action: Array) -> Array:
    """Return the picture before the step: after the last step, Procgen shows the next level.

    The episode's return then already counts the reward that the step earned.
    """
    shot = fitted(running.game.render(), _SIDE)
    running.step(action[None])
    return shot


def _bars(spaces: Spaces, logits: Array, action: Array) -> list[Bar]:
    """The likeliest actions' probabilities, or the first dimensions of a continuous action."""
    if spaces.continuous:
        values = action[:MOST_BARS].tolist()
        return [
            Bar(f"action {i}", (1 + np.tanh(x)) / 2, f"{x:.1f}", True) for i, x in enumerate(values)
        ]
    shares = np.exp(log_softmax(logits))
    names = ACTION_NAMES if spaces == Spaces() else [f"action {i}" for i in range(len(shares))]
    shown = sorted(np.argsort(-shares)[:MOST_BARS])
    return [Bar(names[i], shares[i], f"{shares[i]:.0%}", i == action) for i in shown]


def _grid(
    shots: Mapping[RunningEpisode, Array],
    started: Mapping[RunningEpisode, Take],
    running: Sequence[RunningEpisode],
    config: RenderConfig,
) -> Array:
    rows, columns = config.cells
    side = min(_SIDE, _GRID_SIDE // max(rows, columns) // 2 * 2)  # H.264 needs even sides
    cells = []
    for each, take in started.items():
        caption = "" if config.plain else caption_of(each.episode, take.run)
        cells.append(draw_cell(shots[each], side, caption, done=each not in running))
    return np.vstack([np.hstack(cells[row * columns : (row + 1) * columns]) for row in range(rows)])
