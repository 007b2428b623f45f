"""Real Procgen behind our adapter."""

import threading
from importlib import import_module
from types import SimpleNamespace

import numpy as np
import pytest
from support import IS_PORTED, needs_procgen, users_procgen

from train_procgen.envs import procgen
from train_procgen.envs.factory import adapt
from train_procgen.envs.procgen import make_procgen, settings_of
from train_procgen.envs.procgen_builds import MODE_NUMBERS
from train_procgen.envs.vec_env import EpisodeMonitor
from train_procgen.settings import games
from train_procgen.settings.environment import EnvConfig

pytestmark = needs_procgen


def play(batch, steps=30):
    rng, history = np.random.default_rng(0), []
    for _ in range(steps):
        rewards, ended = batch.step(rng.integers(15, size=len(batch.obs)))
        history.append((rewards.tobytes(), ended.tobytes(), batch.obs.tobytes()))
    return history


@pytest.mark.parametrize(
    ("mode", "game"), [(mode, g) for mode, names in games.GAMES_BY_MODE.items() for g in names]
)
def test_every_game_runs_and_resumes_in_every_mode_it_has(mode, game):
    config = EnvConfig(env_name=game, distribution_mode=mode)
    first, second = make_procgen(config, 2, seed=1), make_procgen(config, 2, seed=2)
    assert all(int(info["level_seed"]) in config.levels for info in first.env.get_info())
    play(first)
    second.restore_state(first.export_state())
    np.testing.assert_array_equal(first.obs, second.obs)
    assert play(first) == play(second)


def test_our_tables_match_procgens():
    env = make_procgen(EnvConfig(), 1, 0).env
    theirs = import_module("procgen_gym.env" if IS_PORTED else "procgen.env")
    assert list(games.GAMES) == theirs.ENV_NAMES
    assert games.EXPLORATION_LEVELS == theirs.EXPLORATION_LEVEL_SEEDS
    assert MODE_NUMBERS.items() < theirs.DISTRIBUTION_MODE_DICT.items()
    keys = theirs.KEY_COMBOS if IS_PORTED else env.combos
    combos = ["+".join(each).lower() or "none" for each in keys]
    assert [name.lower() for name in games.ACTION_NAMES] == combos


@pytest.mark.parametrize(
    "option",
    [
        *("paint_vel_info", "use_backgrounds", "restrict_themes", "use_monochrome_assets"),
        *("use_generated_assets", "center_agent"),
    ],
)
def test_each_visual_option_changes_the_frames(option):
    config = EnvConfig.pick({option: not getattr(EnvConfig, option)})
    changed = make_procgen(config, 4, 0)
    assert not np.array_equal(changed.obs, make_procgen(EnvConfig(), 4, 0).obs)
    assert (changed.export_state() is None) == config.use_generated_assets


def test_settings_are_read_back_from_an_environment():
    config = EnvConfig(env_name="maze,miner", num_levels=3, use_sequential_levels=True)
    assert settings_of(make_procgen(config, 2, 0).env) == config.as_dict()


def test_a_users_own_environment_plays_as_ours_and_tells_its_settings():
    config = EnvConfig(env_name="starpilot", num_levels=7, start_level=300, use_backgrounds=False)
    theirs = users_procgen(2, rand_seed=5, **config.as_dict())
    assert settings_of(theirs) == config.as_dict()
    assert play(adapt(theirs), 300) == play(make_procgen(config, 2, 5), 300)


@pytest.mark.skipif(not IS_PORTED, reason="only procgen-gym has Gymnasium's interface")
def test_no_step_is_lost_inside_gymnasiums_wrappers():
    wrapped = import_module("gymnasium.vector").VectorWrapper(
        users_procgen(2, "ninja", rand_seed=5)
    )
    ours = make_procgen(EnvConfig(env_name="ninja"), 2, 5)
    assert play(adapt(wrapped), 1100) == play(ours, 1100)


def test_a_level_is_made_once_however_often_it_is_set(monkeypatch):
    config = EnvConfig(env_name="maze,starpilot", num_levels=9)
    env, alone = make_procgen(config, 2, 0), EnvConfig(env_name="starpilot").on_levels(4, 1)
    env.set_level(1, 4), play(env)
    expected = make_procgen(alone, 1, 0)
    monkeypatch.setattr(procgen, "open_games", None)
    env.set_level(1, 4)
    for action in range(15):
        np.testing.assert_array_equal(env.obs[1], expected.obs[0])
        env.step(np.full(2, action)), expected.step(np.full(1, action))


@pytest.mark.skipif(IS_PORTED, reason="only gym3 has this lock")
def test_an_environment_can_be_collected_while_another_is_being_made():
    env = make_procgen(EnvConfig(), 1, 0).env
    closing = threading.Thread(target=env.close)
    with env._ffi._lock:  # as cffi holds it while it loads another
        closing.start()
        closing.join(10)
        assert not closing.is_alive()


def test_threads_do_not_change_the_games():
    config = EnvConfig(env_name="coinrun,starpilot")
    alone, threaded, few = (
        make_procgen(config, n, 3, threads=t) for n, t in ((16, 1), (16, 64), (8, 64))
    )
    assert [env.env.options["num_threads"] for env in (alone, threaded, few)] == [0, 2, 0]
    assert play(alone, 100) == play(threaded, 100)


def test_logged_means_cover_the_last_100_episodes():
    env = SimpleNamespace(num_envs=1, step=lambda outcome: map(np.atleast_1d, outcome))
    monitor = EpisodeMonitor(env)
    assert np.isnan(monitor.recent_means()["eprewmean"])
    for episode in range(150):
        monitor.step((episode, False))
        monitor.step((1, True))
    assert monitor.recent_means() == {"eprewmean": 100.5, "eplenmean": 2}
