"""Tells which levels of a Procgen game repeat the layout of a training level.

Different seeds can give the same level. A layout is whatever decides the rewards and the end of an
episode under given actions, so it leaves out backgrounds and the themes of sprites. We compare
layouts by the first state of each level, as Procgen 0.10.7 serializes it.

The decisions below come from each game's source, and each holds in all of the game's modes. A mode
sets sizes, speeds and counts, but not whether the game draws random numbers as it goes.

One random draw is no part of a layout. At every step Procgen tosses a coin for the axis that it
moves first when a velocity is exactly diagonal. That shifts where Ninja's stars stick to a wall.
"""

import hashlib
import struct
from collections.abc import Collection, Sequence
from contextlib import closing
from functools import cache
from typing import NamedTuple

import numpy as np

from train_procgen.envs.procgen import make_procgen
from train_procgen.errors import RunError
from train_procgen.settings.environment import EnvConfig

# In these games no two seeds give the same level.
NEVER_REPEATS = (
    # The first state is not the level, because the seeded generator goes on to draw more:
    "bigfish",  # every fish,
    "bossfight",  # the boss's moves and shots,
    "chaser",  # the enemies' turns and where they hatch again,
    "dodgeball",  # the enemies' turns and the times of their throws,
    "plunder",  # and every ship.
    # The first state is the level, but it has too many forms for one to come up twice:
    "fruitbot",  # 20 or more foods lie at real-valued places,
    "heist",  # the exit and each key lie at real-valued places in a random maze,
    "miner",  # 20 or more boulders are scattered over 100 or more cells,
    "starpilot",  # and all enemies are drawn in advance, at real-valued places.
)


class _Game(NamedTuple):
    """How to compare the levels of a game whose first state is the level."""

    variables: str  # its own, in the state's order: "." is a number, "v" a vector and "t" a theme
    limit: int  # the most seen levels that we compare with, so that it takes under a minute


CAN_REPEAT = {
    # Enemies keep their first speed and turn at walls. A cave may be cut down to a small room.
    "caveflyer": _Game("", 10_000),
    # Enemies patrol a fixed range. A level may have one platform only.
    "climber": _Game("....t..", 50_000),
    # Enemies keep their first speed and turn at walls. A level may have one ledge only.
    "coinrun": _Game(".t.....", 50_000),
    # Only the agent moves. A cave may be cut down to a small room.
    "jumper": _Game(".....t.", 10_000),
    # Cars and logs are drawn as it goes, but a level that has any is told apart by its lanes'
    # real-valued speeds. One without lanes is its first state, with a real-valued starting place.
    "leaper": _Game(".v.v.", 10_000),
    # Only the agent moves. A maze may have 3 x 3 cells.
    "maze": _Game("..", 50_000),
    # Only the agent and its stars move. A level may have one ledge only.
    "ninja": _Game("...t....", 50_000),
}

_FORMAT_VERSION = 0
_END_OF_STATE = struct.pack("<I", 0xCAFECAFE)
_END_EPISODE = np.array([-1])  # Procgen's action for giving up a level


def repeats(
    game: str, levels: Sequence[int], played: EnvConfig, seen: Sequence[range]
) -> list[bool] | None:
    """Tell, for each of `levels` of `game`, whether a level in `seen` has the same layout.

    The mode and the options are those of `played`. The answer is None when it cannot be known:

    - The game is not one of Procgen's.
    - Levels are sequential, so that episodes leave their first level and training leaves `seen`.
    - Layouts must be compared, and `seen` has more levels than the game's limit in `CAN_REPEAT`.
    - Layouts must be compared, and assets are generated. That uses up some of the level's random
      numbers, so a seed gives another layout, and Procgen cannot serialize such a game.

    The other visual options change neither the random draws nor the layouts that we compare.
    """
    if not played.is_procgen or played.use_sequential_levels:
        return None
    seeds = [int(level) for level in levels]  # a range would search for a NumPy integer one by one
    inside = [any(seed in each for each in seen) for seed in seeds]
    if game in NEVER_REPEATS or all(inside) or not any(seen):
        return inside
    limit = CAN_REPEAT[game].limit
    if played.use_generated_assets or any(len(each) > limit for each in seen):
        return None
    trained = {seed for each in seen for seed in each}
    if len(trained) > limit:
        return None
    layout = layouts(game, played.on_levels(0, 0).distribution_mode, trained.union(seeds))
    known = {layout[seed] for seed in trained}
    return [layout[seed] in known for seed in seeds]


def layouts(game: str, mode: str, levels: Collection[int]) -> dict[int, bytes]:
    """Return a digest of each level's layout, for a game in `CAN_REPEAT`. Digests are cached."""
    known = _known_layouts(game, mode)
    if missing := set(levels).difference(known):
        # Making an environment for each level would take four times as long, and gym3 would keep
        # 10 KB of each for good. So we narrow one game's range of levels, and end its episode.
        config = EnvConfig(
            env_name=game,
            distribution_mode=mode,
            num_levels=1,
            use_backgrounds=False,  # Procgen always draws a frame, and plain ones are the quickest
            use_monochrome_assets=True,
        )
        with closing(make_procgen(config, 1, 0)) as source:
            [start] = source.env.get_state()
            at = _parse(start, game, 0).range_offset  # Procgen would die on a wrongly edited state
            for level in missing:
                bounds = struct.pack("<2i", level, level + 1)
                source.env.set_state([start[:at] + bounds + start[at + len(bounds) :]])
                source.env.act(_END_EPISODE)
                [state] = source.env.get_state()
                known[level] = _parse(state, game, level).layout
    return {level: known[level] for level in levels}


@cache
def _known_layouts(game: str, mode: str) -> dict[int, bytes]:
    return {}


class _State(NamedTuple):
    layout: bytes
    range_offset: int  # where the bounds of the game's range of levels are


class _Reader:
    """Reads a state in order, and refuses one that departs from the format that we know."""

    def __init__(self, state: bytes) -> None:
        self._state, self.offset = state, 0

    def expect(self, holds: bool, what: str) -> None:
        if not holds:
            raise RunError(
                "cannot compare the layouts of levels, because this build of Procgen does not "
                f"save a game's state as version 0.10.7 does (unexpected {what} before byte "
                f"{self.offset}). Install version 0.10.7"
            )

    def take(self, size: int) -> bytes:
        self.expect(0 <= size <= len(self._state) - self.offset, "length")
        self.offset += size
        return self._state[self.offset - size : self.offset]

    def words(self, count: int) -> bytes:
        return self.take(4 * count)

    def integer(self) -> int:
        return int.from_bytes(self.words(1), "little", signed=True)

    def skip_generator(self) -> None:
        self.expect(self.integer() in (0, 1), "random generator")
        self.expect(self.take(self.integer())[:1].isdigit(), "random generator")

    def rest(self) -> bytes:
        return self.take(len(self._state) - self.offset)


def _parse(state: bytes, game: str, level: int) -> _State:
    """Read the first state of a game that is held to `level`, and check all that we can."""
    read = _Reader(state)
    read.expect(read.integer() == _FORMAT_VERSION, "version")
    read.expect(read.take(read.integer()) == game.encode(), "game")
    read.words(13)  # options
    range_offset = read.offset
    read.expect((read.integer(), read.integer()) == (level, level + 1), "range of levels")
    read.words(2)
    read.skip_generator()  # the one that chooses levels
    read.skip_generator()  # the level's own
    read.words(5)  # the last step's outcome and action, and the time limit
    read.expect(read.integer() == level, "level")
    read.words(7)
    read.expect(read.integer() == 0, "time")
    read.words(1)
    cells = read.integer()

    entities = set()  # neither their order matters, nor a crate that stands in another's place
    for _ in range(read.integer()):
        entity = read.words(31)
        entities.add(entity[:32] + entity[36:])  # all but its theme
    read.words(19)  # the background, the camera, the last action and constants of the mode
    read.skip_generator()  # the one for assets
    width, height = read.integer(), read.integer()
    read.words(7)  # the camera again
    read.expect(width * height == cells, "size of the world")
    read.expect([read.integer() for _ in range(3)] == [width, height, cells], "size of the grid")
    digest = hashlib.sha256(read.words(cells))

    for kind in CAN_REPEAT[game].variables:
        value = read.words(read.integer() if kind == "v" else 1)
        if kind != "t":
            digest.update(value)
    read.expect(read.rest() == _END_OF_STATE, "ending")
    digest.update(b"".join(sorted(entities)))
    return _State(digest.digest(), range_offset)
