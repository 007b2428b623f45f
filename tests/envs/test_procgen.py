"""Real Procgen behind our adapter."""

import threading
from types import SimpleNamespace

import numpy as np
import pytest
from support import needs_procgen

from train_procgen.envs.procgen import make_procgen, settings_of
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
    from procgen.env import ENV_NAMES, EXPLORATION_LEVEL_SEEDS

    assert list(games.GAMES) == ENV_NAMES
    assert games.EXPLORATION_LEVELS == EXPLORATION_LEVEL_SEEDS
    combos = ["+".join(keys).lower() or "none" for keys in env.combos]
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


def test_an_environment_can_be_collected_while_another_is_being_made():
    env = make_procgen(EnvConfig(), 1, 0).env
    closing = threading.Thread(target=env.close)
    with env._ffi._lock:  # as cffi holds it while it loads another
        closing.start()
        closing.join(10)
        assert not closing.is_alive()


def test_threads_do_not_change_the_games():
    config = EnvConfig(env_name="coinrun,starpilot")
    assert play(make_procgen(config, 4, 3), 200) == play(make_procgen(config, 4, 3, threads=2), 200)


def test_logged_means_cover_the_last_100_episodes():
    env = SimpleNamespace(num_envs=1, step=lambda outcome: map(np.atleast_1d, outcome))
    monitor = EpisodeMonitor(env)
    assert np.isnan(monitor.recent_means()["eprewmean"])
    for episode in range(150):
        monitor.step((episode, False))
        monitor.step((1, True))
    assert monitor.recent_means() == {"eprewmean": 100.5, "eplenmean": 2}
