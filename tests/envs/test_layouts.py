"""Levels that repeat another's layout, on real Procgen."""

import struct
from contextlib import closing

import numpy as np
import pytest
from support import needs_procgen

from train_procgen.envs import layouts as module
from train_procgen.envs.layouts import CAN_REPEAT, NEVER_REPEATS, layouts, repeats
from train_procgen.envs.procgen import make_procgen
from train_procgen.errors import RunError
from train_procgen.settings.environment import EnvConfig
from train_procgen.settings.games import EXPLORATION_LEVELS, GAMES, GAMES_BY_MODE, LEVEL_LIMIT

pytestmark = needs_procgen

PLAIN = {"use_backgrounds": False, "use_monochrome_assets": True, "restrict_themes": True}


def config(game, mode="easy", **options):
    return EnvConfig(env_name=game, distribution_mode=mode, **options)


def only(level):
    return [range(level, level + 1)]


def first_state(game, level, mode="easy", **options):
    with closing(make_procgen(config(game, mode, **options).on_levels(level, 1), 1, 0)) as env:
        return env.env.get_state()[0]


def play(game, mode, level):
    """Return the rewards, ends and plain frames under fixed actions that favour going right."""
    choices = [*range(10), 11, 5, 5, *[7, 8] * 4]  # Ninja's diagonal stars stick to walls at random
    actions = np.random.default_rng(0).choice(choices, (120, 4))
    with closing(make_procgen(config(game, mode, **PLAIN).on_levels(level, 1), 4, 0)) as env:
        steps = [(*env.step(action), env.obs) for action in actions]
    return [np.array(column) for column in zip(*steps, strict=True)]


@pytest.fixture
def no_games(monkeypatch):
    """Give a function after whose call the test fails if it makes a game."""
    return lambda: monkeypatch.setattr(module, "make_procgen", lambda *_: pytest.fail("made one"))


def test_every_game_is_decided_once():
    assert sorted([*CAN_REPEAT, *NEVER_REPEATS]) == sorted(GAMES)


@pytest.mark.parametrize(
    ("game", "mode", "level", "twin"),
    [
        ("coinrun", "easy", 94, 126),
        ("coinrun", "easy", 87990164, 185),  # their crates are listed differently
        ("coinrun", "hard", 5881382, 258),  # and so are these
        ("ninja", "easy", 4, 42),
        ("ninja", "hard", 19, 20),
        ("maze", "easy", 14, 33),
        ("maze", "hard", 11, 18),
        ("climber", "easy", 74, 494),
    ],
)
def test_levels_with_one_layout_play_alike(game, mode, level, twin):
    assert repeats(game, [level], config(game, mode), only(twin)) == [True]
    ours, theirs = play(game, mode, level), play(game, mode, twin)
    assert ours[1].any()  # some episodes ended
    assert all(map(np.array_equal, ours, theirs))


@pytest.mark.parametrize("game", ["coinrun", "ninja", "maze", "climber"])
def test_levels_with_different_layouts_do_not(game):
    assert repeats(game, [1], config(game), only(0)) == [False]
    assert not all(map(np.array_equal, play(game, "easy", 0), play(game, "easy", 1)))


@pytest.mark.parametrize(("game", "share"), [("coinrun", 0.24), ("ninja", 0.14), ("maze", 0.12)])
def test_the_overlap_with_200_easy_levels(game, share):
    found = repeats(game, range(200, 500), config(game), [range(200)])
    assert np.mean(found) == pytest.approx(share, abs=0.05)


@pytest.mark.parametrize(
    ("game", "mode"),
    [
        (game, mode)
        for mode, games in GAMES_BY_MODE.items()
        for game in games
        if game in CAN_REPEAT and mode != "exploration"
    ],
)
def test_a_layout_is_that_of_a_new_game_whatever_it_looks_like(game, mode):
    found = layouts(game, mode, [3, LEVEL_LIMIT - 1])
    looks = [{}, PLAIN | {"center_agent": False, "paint_vel_info": True}]
    for (level, layout), options in zip(found.items(), looks, strict=True):
        assert (
            module._parse(first_state(game, level, mode, **options), game, level).layout == layout
        )


def test_answers_follow_the_order_of_the_levels():
    levels, seen = np.array([94, 1, 126, 94, 0]), [range(1), range(0), range(126, 127)]
    assert repeats("coinrun", levels, config("maze,coinrun"), seen) == [True, False, *[True] * 3]
    assert repeats("coinrun", [], config("coinrun"), seen) == []


def test_exploration_mode_is_a_level_of_hard_mode():
    level = EXPLORATION_LEVELS["maze"]
    found = repeats("maze", [level, 11], config("maze", "exploration"), only(18))
    assert found == [False, True]


def test_layouts_are_made_once_for_each_game_and_mode(no_games):
    assert repeats("coinrun", [94], config("coinrun"), only(126)) == [True]
    no_games()
    assert repeats("coinrun", [126], config("coinrun", **PLAIN), only(94)) == [True]


@pytest.mark.parametrize("game", NEVER_REPEATS)
def test_a_game_that_never_repeats_has_no_limit(game, no_games):
    no_games()
    played = config(game, use_generated_assets=True)
    found = repeats(game, range(10**9 - 1, 10**9 + 300), played, [range(10**9)])
    assert found == [True] + [False] * 300


def test_nothing_is_compared_when_the_seeds_tell(no_games):
    no_games()
    assert repeats("maze", [5, 10**9], config("maze"), [range(LEVEL_LIMIT)]) == [True, True]
    assert repeats("maze", [5], config("maze"), []) == [False]


def test_what_cannot_be_known_is_none(no_games):
    no_games()
    assert repeats("CartPole-v1", [9], EnvConfig(env_name="CartPole-v1"), only(0)) is None
    assert repeats("maze", [9], config("maze", use_generated_assets=True), only(0)) is None
    assert repeats("plunder", [9], config("plunder", use_sequential_levels=True), only(0)) is None
    assert repeats("maze", [0], config("maze"), [range(1, LEVEL_LIMIT)]) is None


def test_the_limit_counts_each_seen_level_once(monkeypatch):
    monkeypatch.setitem(CAN_REPEAT, "maze", CAN_REPEAT["maze"]._replace(limit=4))
    assert repeats("maze", [33], config("maze"), [range(11, 14), range(12, 15)]) == [True]
    assert repeats("maze", [33], config("maze"), [range(11, 14), range(13, 16)]) is None


@pytest.mark.parametrize("game", ["maze", "leaper"])
def test_a_state_in_another_format_is_refused(game):
    state = first_state(game, 7)
    others = [b"", state[:-4], state + bytes(4), struct.pack("<i", 1) + state[4:]]
    others.append(first_state("coinrun", 7))
    others.append(first_state(game, 8))
    for at in range(0, len(state) - 8, 61):  # a field more or a field less, all along the state
        others += [state[:at] + bytes(4) + state[at:], state[:at] + state[at + 4 :]]
    for other in others:
        with pytest.raises(RunError, match=r"does not save a game's state as version 0\.10\.7"):
            module._parse(other, game, 7)
