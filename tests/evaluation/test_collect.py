"""Datasets: whole episodes that replay in plain Procgen, however the command was run."""

import json
import shutil
import signal
from unittest.mock import Mock

import numpy as np
import pytest
from isal import isal_zlib
from support import (
    CARTPOLE,
    ROOT,
    call,
    command,
    needs_procgen,
    started,
    train,
    users_procgen,
    wait_until,
)
from toys import addon

from train_procgen import EnvWrapper, collect_dataset, evaluate_policy
from train_procgen.envs.layouts import _Reader
from train_procgen.envs.procgen import first_state
from train_procgen.envs.procgen_builds import with_gym3_interface
from train_procgen.settings.environment import EnvConfig
from train_procgen.settings.games import GAMES_BY_MODE, time_limit
from train_procgen.storage.lock import take_lock

pytestmark = needs_procgen
ZOO = ROOT / "logs" / "zoo"
SHORT = ZOO / "coinrun", "--max_steps", 40


def read(folder):
    return {path.name: dict(np.load(path)) for path in sorted(folder.glob("*.npz"))}


def assert_same_dataset(first, second):
    ours, theirs = read(first), read(second)
    for name in ours:  # how a batch rounds depends on the CPU
        np.testing.assert_allclose(ours[name].pop("values"), theirs[name].pop("values"), atol=1e-4)
    np.testing.assert_equal(ours, theirs)
    assert (first / "dataset.json").read_text() == (second / "dataset.json").read_text()
    assert {path.name for path in first.iterdir()} == {path.name for path in second.iterdir()}


def assert_replays(episode):
    """Return whether plain Procgen ended the episode in its last step."""
    level = {"num_levels": 1, "start_level": int(episode["level_seeds"][0])}
    game = users_procgen(
        num_envs=1, env_name=str(episode["game"]), distribution_mode="easy", **level
    )
    env, done = with_gym3_interface(game), False
    for frame, action, reward in zip(
        episode["obs"], episode["actions"], episode["rewards"], strict=True
    ):
        assert not done
        np.testing.assert_array_equal(env.observe()[1]["rgb"][0], frame)
        env.act(np.array([action], np.int32))
        [earned], _, [done] = env.observe()
        assert earned == reward
    ends = np.stack([episode["terminated"], episode["truncated"]])
    assert ends.sum() == ends[:, -1].sum() == 1 and (done or ends[1, -1])
    return done


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    folder = tmp_path_factory.mktemp("datasets") / "coinrun"
    call("collect", *SHORT, "--steps", 400, "--output", folder)
    return folder


def test_it_has_the_fewest_whole_episodes_of_the_training_levels_that_are_enough(dataset):
    episodes, described = (
        list(read(dataset).values()),
        json.loads((dataset / "dataset.json").read_text()),
    )
    lengths = [len(episode["actions"]) for episode in episodes]
    assert sum(lengths[:-1]) < 400 <= sum(lengths) == described["steps"]
    assert [episode["level_seeds"][0] for episode in episodes] == list(range(described["episodes"]))
    assert described["mean_return"] == pytest.approx(
        np.mean([e["rewards"].sum() for e in episodes])
    )
    assert [assert_replays(e) for e in episodes] == [e["terminated"][-1] for e in episodes]
    assert {bool(e["truncated"][-1]) for e in episodes} == {True, False}
    assert not episodes[0].keys() & {"policy_actions", "policy_obs"}


def test_a_dataset_goes_on_and_grows_as_if_it_had_been_made_at_once(dataset, tmp_path):
    collect_dataset(ZOO / "coinrun", steps=200, output=tmp_path, max_steps=40)
    (tmp_path / "0000002.npz").unlink()
    (tmp_path / ".0000002.npz.123.partial").write_text("half")
    kept = (tmp_path / "0000001.npz").stat().st_mtime_ns
    call("collect", *SHORT, "--steps", 400, "--output", tmp_path)
    assert_same_dataset(dataset, tmp_path)
    assert (tmp_path / "0000001.npz").stat().st_mtime_ns == kept


@pytest.mark.shared_ranks
def test_any_number_of_ranks_gives_the_same_dataset(dataset, tmp_path):
    call("collect", *SHORT, "--steps", 400, "--output", tmp_path, ranks=2)
    assert_same_dataset(dataset, tmp_path)


@pytest.mark.process
def test_a_signal_loses_no_finished_episode(tmp_path):
    flags = *SHORT, "--steps", 15_000, "--output"
    with started(command("collect", *flags, tmp_path / "stopped")) as job:
        wait_until(lambda: list(tmp_path.glob("stopped/[0-9]*")), job)
        job.send_signal(signal.SIGTERM)
        assert job.wait(60) == 128 + signal.SIGTERM
    assert "episodes" not in json.loads((tmp_path / "stopped" / "dataset.json").read_text())
    for name in ("stopped", "whole"):
        call("collect", *flags, tmp_path / name)
    assert_same_dataset(tmp_path / "stopped", tmp_path / "whole")


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (("--seed", 1), "differs in seed"),
        (("--epsilon", 0.1), "differs in epsilon"),
        (("--start_level", 5), "differs in games"),
        ((ZOO / "maze",), "differs in weights"),
        (("--steps", 399), "can only grow"),
    ],
)
def test_another_datasets_folder_is_refused_and_left_as_it_is(dataset, tmp_path, flags, words):
    folder = shutil.copytree(dataset, tmp_path / "copy")
    assert (
        words in call("collect", *SHORT, "--steps", 400, "--output", folder, *flags, code=2).stderr
    )
    assert_same_dataset(dataset, folder)


def test_a_folder_that_is_not_free_is_refused(dataset, tmp_path):
    def refusal(folder):
        return call("collect", *SHORT, "--steps", 400, "--output", folder, code=2).stderr

    (folder := shutil.copytree(dataset, tmp_path / "copy")).joinpath("0000001.npz").write_text("?")
    assert "delete it to collect it again" in refusal(folder)
    assert "use a new or empty folder" in refusal(tmp_path)
    with take_lock(folder / ".lock"):
        assert "another job" in refusal(folder)
    assert "--steps" in call("collect", *SHORT, code=2).stderr


def test_checkpoints_take_turns_and_epsilon_mixes_in_random_actions(tmp_path):
    agents = [ZOO / "maze", ZOO / "starpilot"]
    collect_dataset(agents, steps=1500, output=tmp_path, epsilon=0.3, max_steps=60, levels=[7, 300])
    episodes = list(read(tmp_path).values())
    assert [str(e["game"]) for e in episodes] == [agents[n % 2].name for n in range(len(episodes))]
    assert {e["level_seeds"][0] for e in episodes} == {7, 300}
    changed = np.concatenate([e["actions"] != e["policy_actions"] for e in episodes])
    assert changed.mean() == pytest.approx(0.3 * 14 / 15, abs=0.05)
    assert len({e["actions"].tobytes() for e in episodes[1::2]}) == len(episodes[1::2])
    for episode in episodes:
        assert_replays(episode)


class Meddles(EnvWrapper):
    def observation(self, obs):
        return obs // 2

    def step(self, actions):
        first, _ = self.env.step((actions + 1) % 15)
        rewards, dones = self.env.step(actions)
        return first + rewards, dones


def test_the_games_own_steps_are_kept_beside_the_policys(tmp_path):
    wrapper = addon(wraps_evaluation=True, wrap_env=lambda self, env, rng: Meddles(env, rng))
    collect_dataset(ZOO / "starpilot", steps=60, output=tmp_path, addon=wrapper, max_steps=31)
    for episode in read(tmp_path).values():
        assert_replays(episode)
        np.testing.assert_array_equal(
            episode["actions"][::2], (episode["policy_actions"][::2] + 1) % 15
        )
        np.testing.assert_array_equal(episode["policy_obs"][::2], episode["obs"][::2] // 2)


def test_a_time_out_is_a_truncation():
    report = evaluate_policy(
        ZOO / "maze", episodes=12, num_levels=12, start_level=1000, trajectories=True
    )
    ends = {
        (e["length"] == 500, bool(e["trajectory"]["truncated"][-1])) for e in report["episodes"]
    }
    assert ends == {(True, True), (False, False)}


def test_a_gymnasium_environment_says_how_its_episode_ended(tmp_path):
    for game, is_cut in (("CartPole-v1", False), ("MountainCar-v0", True)):
        train(tmp_path / game, 1, "--env_name", game, base=CARTPOLE)
        collect_dataset(tmp_path / game, steps=1, output=tmp_path / f"{game}-data")
        [episode] = read(tmp_path / f"{game}-data").values()
        assert (episode["truncated"][-1], episode["terminated"][-1]) == (is_cut, not is_cut)


@pytest.mark.long
def test_the_time_limits_are_those_in_procgens_states():
    for mode in GAMES_BY_MODE.keys() - {"exploration"}:
        for game in GAMES_BY_MODE[mode]:
            state = _Reader(
                first_state(EnvConfig(env_name=game, distribution_mode=mode, num_levels=1))[0]
            )
            state.words(1), state.take(state.integer()), state.words(17)
            state.skip_generator(), state.skip_generator(), state.words(4)
            assert state.integer() == time_limit(game, mode), (game, mode)


def test_zipfile_compresses_with_the_fast_library(tmp_path, monkeypatch):
    compress, made = isal_zlib.compressobj, []
    monkeypatch.setattr(
        isal_zlib, "compressobj", lambda *how: made.append(Mock(wraps=compress(*how))) or made[-1]
    )
    collect_dataset(ZOO / "maze", steps=1, max_steps=5, output=tmp_path)
    assert made and all(each.compress.called and each.flush.called for each in made)
    assert_replays(read(tmp_path)["0000000.npz"])
