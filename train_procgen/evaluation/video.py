"""Plays episodes at Procgen's full resolution, and records them as a video."""

import logging
import math
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from dataclasses import replace
from itertools import chain, count
from pathlib import Path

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
from train_procgen.evaluation.panel import MOST_BARS, Bar, draw_cell, draw_panel, fitted
from train_procgen.evaluation.targets import Source, Target
from train_procgen.networks.distributions import log_softmax
from train_procgen.runtime.stopping import Poll, never
from train_procgen.settings.evaluation import RenderConfig
from train_procgen.settings.games import ACTION_NAMES, FRAMES_PER_SECOND
from train_procgen.settings.network import Spaces
from train_procgen.storage.files import naming, replacing
from train_procgen.storage.outputs import require_empty

log = logging.getLogger(__name__)
_SIDE, _GRID_SIDE = 512, 1024


def render(evaluator: Evaluator, source: Source) -> None:
    """Record what the options describe, and report its episodes. One rank does this alone."""
    given, config = evaluator.given, RenderConfig.pick(evaluator.given)
    if evaluator.config.checkpoint == "all":
        raise UsageError("--checkpoint all is not allowed for one video: use latest or best")
    if config.frames:
        require_empty("frames", config.frames)
    output = config.output if "output" in given or not config.frames else None
    target, *others = evaluator.open([source], {"output": output})
    if others:
        raise UsageError(f"a video shows one run, and {source} holds several")
    if given.keys() & {"start_level", "num_levels"}:
        for level in (level for level in config.chosen_levels if level not in target.env.levels):
            raise UsageError(f"--level {level} is not among --start_level and --num_levels")
    spaces_of(target.env, render=True)  # this refuses an environment that cannot be rendered

    tasks, scored = _plan(target, config, evaluator.config.seed)
    [(_, policy)] = evaluator.each([target])
    actor, counter = Actor(policy, evaluator.config, evaluator.addons(target)), count(1)
    video = replacing(Path(output)) if output else nullcontext()
    with video as scratch, evaluator.progress("frames", None) as advance:
        episodes = record_video(actor, tasks, config, scratch, lambda: advance(next(counter), ""))
    for task, episode in zip(tasks, episodes, strict=True):
        how = f" ({'as' if task in scored else 'not'} in evaluate --episodes {config.of_episodes})"
        log.info(
            f"{replace(target.env, env_name=episode.game).title}, level {episode.level}: return "
            f"{episode.total:g} in {episode.length} steps{', won' if episode.won else ''}"
            f"{', cut off' if episode.capped else ''}{how if config.chosen_levels else ''}"
        )
    frames, written = next(counter) - 1, " and ".join(filter(None, [output, config.frames]))
    log.info(f"wrote {written}: {frames} frames, {frames / FRAMES_PER_SECOND:.1f} seconds")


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
    actor: Actor, tasks: Sequence[Task], config: RenderConfig, path: Path | None, poll: Poll = never
) -> list[Episode]:
    """Return the episodes. Any video goes to `path`, in the format of `config.output`."""
    episodes: list[Episode] = []

    def scene(together: Sequence[Task]) -> Iterator[Array]:
        started = [actor.start(task, render=True) for task in together]
        name = "grid" if config.grid else f"{len(episodes):02d}-level-{together[0].level}"
        episodes.extend(each.episode for each in started)
        for step, picture in enumerate(_pictures(started, actor, config)):
            poll()
            if config.frames:
                _write_png(picture, Path(config.frames, f"{name}-{step:05d}.png"))
            yield picture
        for each in started:
            each.game.close()

    scenes = [tasks] if config.grid else [[task] for task in tasks]
    pictures = chain.from_iterable(map(scene, scenes))
    if path:
        encode(pictures, path, gif=config.output.lower().endswith(".gif"))
    else:
        deque(pictures, maxlen=0)
    return episodes


def _write_png(picture: Array, path: Path) -> None:
    with naming(path.parent):
        path.parent.mkdir(parents=True, exist_ok=True)
    with replacing(path) as scratch:
        Image.fromarray(picture).save(scratch, "png", compress_level=1)


def _pictures(
    started: Sequence[RunningEpisode], actor: Actor, config: RenderConfig
) -> Iterator[Array]:
    """Yield one picture per step, with the reward that the step earned already counted.

    Each is taken before its step: after an episode's last step, Procgen shows the next level.
    """
    shots: dict[RunningEpisode, Array] = {}
    values: list[float] = []
    while running := [each for each in started if not each.done]:
        logits, value = actor.forward(running)
        actions, first = actor.choose(running, logits), running[0]
        obs, bars = first.memory.newest[0], _bars(first.game.spaces, logits[0], actions[0])
        for each, action in zip(running, actions[:, None], strict=True):
            shots[each] = fitted(each.game.render(), _SIDE)
            each.step(action)
        if config.grid:
            yield _grid(shots, running, config)
        elif config.plain:
            yield shots[first]
        else:
            values.append(float(value[0]))
            yield np.hstack([shots[first], draw_panel(first.episode, obs, values, bars)])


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
    shots: dict[RunningEpisode, Array], running: Sequence[RunningEpisode], config: RenderConfig
) -> Array:
    rows, columns = config.cells
    side = min(_SIDE, _GRID_SIDE // max(rows, columns) // 2 * 2)  # H.264 needs even sides
    cells = [
        draw_cell(shot, side, None if config.plain else each.episode, done=each not in running)
        for each, shot in shots.items()
    ]
    return np.vstack([np.hstack(cells[row * columns : (row + 1) * columns]) for row in range(rows)])
