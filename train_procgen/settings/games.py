"""Procgen's games and modes. It kills the process when asked for any other, so we check first."""

import re
from collections.abc import Mapping
from typing import Any

# The returns that normalize to 0 and 1: (easy low, easy high, hard low, hard high). From Cobbe
# et al., "Leveraging Procedural Generation to Benchmark Reinforcement Learning", as given in
# openai/train-procgen (MIT licence). The paper's appendix differs in two: its easy ranges of Jumper
# and Leaper start at 3.
_SCORE_RANGES = {
    "bigfish": (1.0, 40.0, 0.0, 40.0),
    "bossfight": (0.5, 13.0, 0.5, 13.0),
    "caveflyer": (3.5, 12.0, 2.0, 13.4),
    "chaser": (0.5, 13.0, 0.5, 14.2),
    "climber": (2.0, 12.6, 1.0, 12.6),
    "coinrun": (5.0, 10.0, 5.0, 10.0),
    "dodgeball": (1.5, 19.0, 1.5, 19.0),
    "fruitbot": (-1.5, 32.4, -0.5, 27.2),
    "heist": (3.5, 10.0, 2.0, 10.0),
    "jumper": (1.0, 10.0, 1.0, 10.0),
    "leaper": (1.5, 10.0, 1.5, 10.0),
    "maze": (5.0, 10.0, 4.0, 10.0),
    "miner": (1.5, 13.0, 1.5, 20.0),
    "ninja": (3.5, 10.0, 2.0, 10.0),
    "plunder": (4.5, 30.0, 3.0, 30.0),
    "starpilot": (2.5, 64.0, 1.5, 35.0),
}

GAMES = tuple(_SCORE_RANGES)

# Exploration mode is hard mode held to this one level.
EXPLORATION_LEVELS = {
    "caveflyer": 1259048185,
    "climber": 1561126160,
    "coinrun": 1949448038,
    "heist": 876640971,
    "jumper": 1434825276,
    "leaper": 1318677581,
    "maze": 158988835,
    "ninja": 1123500215,
}

GAMES_BY_MODE = {
    "easy": GAMES,
    "hard": GAMES,
    "extreme": ("chaser", "dodgeball", "leaper", "starpilot"),
    "memory": ("caveflyer", "dodgeball", "heist", "jumper", "maze", "miner"),
    "exploration": tuple(EXPLORATION_LEVELS),
}

_TIME_LIMITS = {"bigfish": 6000, "bossfight": 4000, "plunder": 4000, "leaper": 500, "maze": 500}
LEVEL_LIMIT = 2**31 - 1  # level seeds lie below it
FRAME_SHAPE = (64, 64, 3)
FRAMES_PER_SECOND = 15
ACTION_NAMES = (
    *("left+down", "left", "left+up", "down", "none", "up", "right+down", "right", "right+up"),
    *("D", "A", "W", "S", "Q", "E"),
)


def scoring_mode(settings: Mapping[str, Any]) -> str | None:
    """The mode to normalize and compare by. The paper's figures are for episodes of one level."""
    mode: str | None = settings.get("distribution_mode")
    return f"sequential {mode}" if settings.get("use_sequential_levels") else mode


def score_range(game: str, mode: str | None) -> tuple[float, float] | None:
    """The returns that normalize to 0 and 1. They are defined for easy and hard mode only."""
    if game not in GAMES or mode not in ("easy", "hard"):
        return None
    return _SCORE_RANGES[game][:2] if mode == "easy" else _SCORE_RANGES[game][2:]


def normalized_return(game: str, mode: str | None, raw: float) -> float | None:
    ends = score_range(game, mode)
    return ends and (raw - ends[0]) / (ends[1] - ends[0])


def game_named(text: str) -> str:
    """Our name for a game that others write as Big Fish or procgen-bigfish-v0, or else the text."""
    found = re.fullmatch(r"(procgen\w*[:/])*procgen-(\w+)-v0", text)
    name = re.sub(r"[\W_]", "", found[2] if found else text).lower()
    return name if name in GAMES else text


def time_limit(game: str, mode: str) -> int:
    """The steps after which Procgen ends a level, and reports that as an ordinary end."""
    return 2000 if (game, mode) == ("jumper", "memory") else _TIME_LIMITS.get(game, 1000)
