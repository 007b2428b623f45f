"""Draws a video's side panel, and the captions of a grid of episodes."""

from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from PIL import Image, ImageDraw, ImageFont, ImageOps

from train_procgen.arrays import Array
from train_procgen.evaluation.episodes import Episode

WIDTH, HEIGHT, MOST_BARS = 320, 512, 15
_LEFT, _RIGHT = 14, WIDTH - 14
_BACK, _WELL, _TEXT, _FAINT = (22, 25, 31), (38, 43, 53), (235, 238, 242), (150, 158, 170)
_BLUE, _ORANGE = (86, 160, 235), (245, 166, 60)


class Bar(NamedTuple):
    name: str
    share: float  # the bar's length, from 0 to 1
    text: str
    taken: bool


def fitted(picture: Array, side: int) -> Array:
    """Scale a picture to fit a square, with black margins."""
    image = Image.fromarray(picture)
    return np.asarray(ImageOps.pad(image, (side, side), Image.Resampling.BOX))


@cache
def _font(size: int) -> Any:
    return ImageFont.load_default(size)


def draw_panel(episode: Episode, obs: Array, values: Sequence[float], bars: list[Bar]) -> Array:
    """Draw the return so far, the observation, the value estimates and the action bars."""
    image = Image.new("RGB", (WIDTH, HEIGHT), _BACK)
    pen = ImageDraw.Draw(image)
    pen.text((_LEFT, 12), episode.game, _TEXT, _font(20))
    pen.text((_LEFT, 40), f"level {episode.level}", _FAINT, _font(14))
    pen.text((_LEFT, 60), f"step {len(values)}", _FAINT, _font(14))
    pen.text((_LEFT, 92), "return", _FAINT, _font(14))
    pen.text((_LEFT, 108), f"{round(episode.total, 2):g}", _TEXT, _font(30))
    if obs.dtype == np.uint8 and obs.shape[2:] == (3,):
        image.paste(Image.fromarray(fitted(obs, 128)), (_RIGHT - 128, 12))
        pen.text((_RIGHT, 143), "what the agent sees", _FAINT, _font(12), anchor="ra")
    _draw_values(pen, values, top=182, bottom=246)
    _draw_actions(pen, bars, top=276)
    return np.asarray(image)


def _draw_values(pen: ImageDraw.ImageDraw, values: Sequence[float], top: int, bottom: int) -> None:
    pen.text((_LEFT, top - 19), f"value {values[-1]:.2f} (in scaled rewards)", _TEXT, _font(13))
    left, low, high = _LEFT + 36, min(values), max(values)
    pen.rectangle((left, top, _RIGHT, bottom), _WELL)
    pen.text((left - 4, top), f"{high:.2f}", _FAINT, _font(11), anchor="ra")
    pen.text((left - 4, bottom), f"{low:.2f}", _FAINT, _font(11), anchor="rd")
    xs = left + (_RIGHT - left) * np.arange(len(values)) / max(len(values) - 1, 60)
    ys = bottom - 3 - (bottom - top - 6) * (np.array(values) - low) / ((high - low) or 1)
    pen.line(list(zip(xs.tolist(), ys.tolist(), strict=True)), _BLUE, width=2)


def _draw_actions(pen: ImageDraw.ImageDraw, bars: list[Bar], top: int) -> None:
    pen.text((_LEFT, top - 21), "actions (orange: taken)", _TEXT, _font(13))
    left, right = _LEFT + 76, _RIGHT - 36
    for index, (name, share, text, taken) in enumerate(bars):
        y, colour = top + 15 * index, _ORANGE if taken else _FAINT
        pen.text((left - 6, y + 6), name, colour, _font(12), anchor="rm")
        pen.rectangle((left, y + 1, right, y + 11), _WELL)
        bar = _ORANGE if taken else _BLUE
        pen.rectangle((left, y + 1, left + (right - left) * share, y + 11), bar)
        pen.text((_RIGHT, y + 6), text, colour, _font(12), anchor="rm")


def caption_of(episode: Episode, run: str) -> str:
    return f"{run}\nlevel {episode.level}\nreturn {round(episode.total, 2):g}".lstrip()


def draw_cell(picture: Array, side: int, caption: str, *, done: bool) -> Array:
    """Draw one cell of a grid, dimmed if `done`."""
    image = Image.fromarray(picture).resize((side, side), Image.Resampling.BOX)
    if done:
        image = image.point(lambda level: level // 2)
    font = _font(max(11, side // 24))
    ImageDraw.Draw(image).text((6, 4), caption, _TEXT, font, stroke_width=2, stroke_fill=_BACK)
    return np.asarray(image)
