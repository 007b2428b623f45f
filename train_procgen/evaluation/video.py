"""Plays episodes at Procgen's full resolution, and turns them into a film."""

from collections.abc import Callable, Iterator, Sequence
from itertools import chain, count
from pathlib import Path

import numpy as np

from train_procgen.arrays import Array
from train_procgen.config.games import ACTION_NAMES
from train_procgen.config.network import Spaces
from train_procgen.config.rendering import RenderConfig
from train_procgen.evaluation.actors import Plain
from train_procgen.evaluation.encoder import encode
from train_procgen.evaluation.episodes import Episode, Play, open_game
from train_procgen.evaluation.levels import Task
from train_procgen.evaluation.panel import MOST_BARS, Bar, draw_cell, draw_panel, fitted
from train_procgen.networks.actions import log_probabilities
from train_procgen.parallel.stopping import never
from train_procgen.ppo2.agent import Agent

_SIDE, _GRID_SIDE = 512, 1024


def record_video(
    agent: Agent,
    tasks: Sequence[Task],
    config: RenderConfig,
    path: Path,
    *,
    deterministic: bool = False,
    poll: Callable[[], None] = never,
) -> list[Episode]:
    """Write the film to `path`, in the format of `config.output`, and return its episodes."""
    actor = Plain(agent, deterministic=deterministic)
    episodes: list[Episode] = []

    def scene(together: Sequence[Task]) -> Iterator[Array]:
        plays = [Play(task, open_game(task, render=True)) for task in together]
        episodes.extend(play.episode for play in plays)
        for picture in _pictures(plays, actor, config):
            poll()
            yield picture
        for play in plays:
            play.games.close()

    scenes = [tasks] if config.grid else [[task] for task in tasks]
    pictures = chain.from_iterable(map(scene, scenes))
    encode(pictures, path, gif=config.output.lower().endswith(".gif"))
    return episodes


def _pictures(plays: Sequence[Play], actor: Plain, config: RenderConfig) -> Iterator[Array]:
    """One picture per step, with the reward that the step earned already counted.

    Each is taken before its step: after an episode's last step, Procgen shows the next level.
    """
    shots: dict[Play, Array] = {}
    values: list[float] = []
    for _ in range(config.max_steps) if config.max_steps else count():
        running = [play for play in plays if not play.over]
        if not running:
            return
        logits, value = actor.look(running)
        actions = actor.choose(running, logits)
        seen, spaces = running[0].games.frames[0], running[0].games.spaces
        for play, action in zip(running, actions[:, None], strict=True):
            shots[play] = fitted(play.games.picture(), _SIDE)
            play.step(action)
        if config.grid:
            yield _grid(shots, running, config)
        elif config.plain:
            yield shots[plays[0]]
        else:
            values.append(float(value[0]))
            panel = draw_panel(plays[0].episode, seen, values, _bars(spaces, logits[0], actions[0]))
            yield np.hstack([shots[plays[0]], panel])


def _bars(spaces: Spaces, logits: Array, action: Array) -> list[Bar]:
    """The likeliest actions' probabilities, or the first dimensions of a continuous action."""
    if spaces.continuous:
        values = action[:MOST_BARS].tolist()
        return [
            Bar(f"action {i}", (1 + np.tanh(x)) / 2, f"{x:.1f}", True) for i, x in enumerate(values)
        ]
    shares = np.exp(log_probabilities(logits))
    names = ACTION_NAMES if spaces == Spaces() else [f"action {i}" for i in range(len(shares))]
    shown = sorted(np.argsort(-shares)[:MOST_BARS])
    return [Bar(names[i], shares[i], f"{shares[i]:.0%}", i == action) for i in shown]


def _grid(shots: dict[Play, Array], running: Sequence[Play], config: RenderConfig) -> Array:
    rows, columns = config.cells
    side = min(_SIDE, _GRID_SIDE // max(rows, columns) // 2 * 2)  # H.264 needs even sides
    cells = [
        draw_cell(shot, side, None if config.plain else play.episode, over=play not in running)
        for play, shot in shots.items()
    ]
    return np.vstack([np.hstack(cells[row * columns : (row + 1) * columns]) for row in range(rows)])
