"""Streams frames into an H.264 or GIF file, holding only a few at a time."""

from collections.abc import Iterable, Iterator
from fractions import Fraction
from itertools import chain
from pathlib import Path
from typing import Any

import av

from train_procgen.arrays import Array
from train_procgen.settings.games import FRAMES_PER_SECOND

_TICK = Fraction(1, FRAMES_PER_SECOND)


def encode(pictures: Iterator[Array], path: Path, *, gif: bool) -> int:
    """Write RGB pictures of one size, and return how many there were."""
    first = next(pictures)
    height, width, _ = first.shape
    frames = _frames(chain([first], pictures))
    options = {} if gif else {"movflags": "+faststart"}  # lets a browser play while it loads
    # FFmpeg would read a relative path that contains a colon as a protocol.
    with av.open(str(path.absolute()), "w", "gif" if gif else "mp4", options=options) as container:
        stream: Any = container.add_stream("gif" if gif else "libx264", rate=FRAMES_PER_SECOND)
        stream.width, stream.height = width, height
        stream.pix_fmt = "pal8" if gif else "yuv420p"  # the H.264 format that every browser plays
        if not gif:
            stream.options = {"crf": "20", "preset": "veryfast", "threads": "1"}
        count = 0
        for frame in _with_palettes(frames, width, height) if gif else frames:
            container.mux(stream.encode(frame))
            count += 1
        container.mux(stream.encode(None))
    return count


def _frames(pictures: Iterable[Array]) -> Iterator[av.VideoFrame]:
    for index, picture in enumerate(pictures):
        frame = av.VideoFrame.from_ndarray(picture, format="rgb24")
        frame.pts, frame.time_base = index, _TICK
        yield frame


def _with_palettes(frames: Iterable[av.VideoFrame], width: int, height: int) -> Iterator[Any]:
    """Give each frame its own palette. A shared palette would need the whole video in memory."""
    graph = av.filter.Graph()
    source = graph.add_buffer(width=width, height=height, format="rgb24", time_base=_TICK)
    split, make = graph.add("split"), graph.add("palettegen", "stats_mode=single")
    use = graph.add("paletteuse", "new=1:dither=none")
    source.link_to(split)
    split.link_to(use, 0, 0)
    split.link_to(make, 1, 0)
    make.link_to(use, 0, 1)
    use.link_to(graph.add("buffersink"))
    graph.configure()
    for frame in chain(frames, [None]):
        graph.push(frame)
        while True:
            try:
                yield graph.pull()
            except (BlockingIOError, EOFError):
                break
