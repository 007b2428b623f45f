"""The constants that every normalized score depends on."""

import pytest

from train_procgen.settings.games import GAMES, normalized_return

# Each game's returns that normalize to 0 and 1 in openai/train-procgen, in easy and in hard mode.
PUBLISHED = {
    "bigfish": {"easy": (1, 40), "hard": (0, 40)},
    "bossfight": {"easy": (0.5, 13), "hard": (0.5, 13)},
    "caveflyer": {"easy": (3.5, 12), "hard": (2, 13.4)},
    "chaser": {"easy": (0.5, 13), "hard": (0.5, 14.2)},
    "climber": {"easy": (2, 12.6), "hard": (1, 12.6)},
    "coinrun": {"easy": (5, 10), "hard": (5, 10)},
    "dodgeball": {"easy": (1.5, 19), "hard": (1.5, 19)},
    "fruitbot": {"easy": (-1.5, 32.4), "hard": (-0.5, 27.2)},
    "heist": {"easy": (3.5, 10), "hard": (2, 10)},
    "jumper": {"easy": (1, 10), "hard": (1, 10)},
    "leaper": {"easy": (1.5, 10), "hard": (1.5, 10)},
    "maze": {"easy": (5, 10), "hard": (4, 10)},
    "miner": {"easy": (1.5, 13), "hard": (1.5, 20)},
    "ninja": {"easy": (3.5, 10), "hard": (2, 10)},
    "plunder": {"easy": (4.5, 30), "hard": (3, 30)},
    "starpilot": {"easy": (2.5, 64), "hard": (1.5, 35)},
}


@pytest.mark.parametrize("mode", ["easy", "hard"])
def test_the_published_ends_of_each_range_normalize_to_0_and_1(mode):
    assert set(PUBLISHED) == set(GAMES)
    for game, ends in PUBLISHED.items():
        assert [normalized_return(game, mode, end) for end in ends[mode]] == [0, 1], game
