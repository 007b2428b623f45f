"""Gymnasium's environments: resets, time limits, scaling, resuming and the commands."""

import json
import re
import shlex
from contextlib import closing
from functools import partial
from types import SimpleNamespace

import av
import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.envs.registration import EnvSpec
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv
from gymnasium.wrappers import TimeLimit, TransformObservation
from support import (
    ROOT,
    assert_same_arrays,
    assert_same_run,
    call,
    command,
    cut_back,
    latest,
    rows,
    run,
)

from train_procgen import Runner, learn, load_model
from train_procgen.envs.factory import adapt, make_env
from train_procgen.evaluation import episodes
from train_procgen.methods.ppo2 import scale_rewards
from train_procgen.settings.environment import EnvConfig


class Counter(gymnasium.Env):
    """Shows its step. It ends by itself after `length` steps, and pays 1 for each."""

    observation_space, action_space = spaces.Box(0, 99, (1,)), spaces.Box(-0.1, 0.1, (2,))

    def __init__(self, length):
        self._length, self._time = length, 0

    def reset(self, *, seed=None, options=None):
        self._time = 0
        return np.zeros(1, "f4"), {}

    def step(self, action):
        assert action in self.action_space
        self._time += 1
        return np.full(1, self._time, "f4"), 1.0, self._time == self._length, False, {}


def counters(mode=AutoresetMode.NEXT_STEP):
    """The first ends after 2 steps, and the second is cut short after 3."""
    makers = [lambda: Counter(2), lambda: TimeLimit(Counter(9), 3)]
    return SyncVectorEnv(makers, autoreset_mode=mode)


@pytest.mark.parametrize("mode", AutoresetMode)
def test_no_step_is_spent_on_a_reset_and_a_time_limit_is_bootstrapped(mode):
    def value(obs, **_):
        return 100 + obs[:, 0]

    def step(obs, **_):
        return np.full((2, 2), 5.0), value(obs), None, np.zeros(2)

    model = SimpleNamespace(step=step, value=value)
    runner = Runner(env=counters(mode), model=model, nsteps=6, gamma=0.5, lam=0)
    obs, returns, masks, actions, *_, infos = runner.run()
    assert obs.ravel().tolist() == [0, 1, 0, 1, 0, 1, 0, 1, 2, 0, 1, 2]
    assert [episode["l"] for episode in infos] == [2, 3, 2, 2, 3]
    assert actions.shape == (12, 2) and (actions == 5).all()  # clipped only for the environment
    dones = np.c_[masks.reshape(2, 6)[:, 1:], [True, True]]
    rewards = scale_rewards({"rewards": np.ones((2, 6)), "dones": dones}, 0.99, {}, {}).ravel()
    following = [101, 0, 101, 0, 101, 0, 101, 102, 103, 101, 102, 103]
    np.testing.assert_allclose(returns, rewards + 0.5 * np.array(following), atol=1e-4)


def test_gymnasiums_default_vector_form_works_and_a_wrapped_one_names_its_fix():
    games = adapt(gymnasium.make_vec("CartPole-v1", 3), seed=0)
    rewards, ended = zip(*(games.step(np.zeros(3, int)) for _ in range(40)), strict=True)
    assert np.sum(ended) > 6 and np.all(rewards)  # a step spent on a reset would pay nothing
    wrap = gymnasium.wrappers.vector.RecordEpisodeStatistics
    with pytest.raises(ValueError, match="resets on the next step") as refusal:
        adapt(wrap(counters()))
    options = {"vectorization_mode": "sync", "vector_kwargs": {"autoreset_mode": "Disabled"}}
    assert str(options["vector_kwargs"]) in str(refusal.value)
    halve = partial(gymnasium.wrappers.vector.TransformObservation, func=lambda obs: obs / 2)
    for wrapper in (wrap, halve, gymnasium.wrappers.vector.FlattenObservation):
        env = adapt(wrapper(gymnasium.make_vec("CartPole-v1", 3, **options)), seed=0)
        assert all(env.step(np.zeros(3, int))[0].all() for _ in range(40))


@pytest.mark.process
@pytest.mark.parametrize("shared_memory", [True, False])
@pytest.mark.parametrize("mode", AutoresetMode)
def test_an_asynchronous_vector_gives_no_false_step_or_is_refused(shared_memory, mode):
    makers = [partial(gymnasium.make, "CartPole-v1")] * 2
    with closing(AsyncVectorEnv(makers, shared_memory, autoreset_mode=mode)) as vector:
        if mode == AutoresetMode.NEXT_STEP and not shared_memory:
            with pytest.raises(ValueError, match="autoreset_mode='Disabled'"):
                adapt(vector)
            return
        games = adapt(vector, seed=0)
        rewards, ended = zip(*(games.step(np.zeros(2, int)) for _ in range(40)), strict=True)
    assert np.sum(ended) > 4 and np.all(rewards)


class Preprocessed(gymnasium.vector.VectorEnv):
    """Like Atari's vector form, it shows other observations than its single environment."""

    def __init__(self, num_envs):
        self.num_envs, self.metadata = num_envs, {"autoreset_mode": AutoresetMode.NEXT_STEP}
        self.single_observation_space = spaces.Box(0, 255, (4, 84, 84), "u1")
        self.single_action_space = Counter.action_space


def test_a_vector_form_is_made_again_only_if_it_is_the_same_environment():
    spec = EnvSpec("Mine-v0", partial(Counter, 3), vector_entry_point=Preprocessed)
    heavier = gymnasium.make_vec("CartPole-v1", 2)
    heavier.gravity = 20.0
    for env in (gymnasium.make_vec(spec, 2), heavier):
        with pytest.raises(ValueError, match="vectorization_mode='sync'"):
            adapt(env)
    short = adapt(gymnasium.make_vec("CartPole-v1", 2, max_episode_steps=3), seed=0)
    assert [short.step(np.zeros(2, int))[1].all() for _ in range(3)] == [False, False, True]


def test_images_with_their_channels_first_train_as_the_same_images_with_them_last(tmp_path):
    image = np.random.default_rng(0).integers(25, size=(8, 8, 3), dtype="u1")

    def trained(order, **options):
        space = spaces.Box(0, 255, image.transpose(order).shape, "u1")

        def show(obs):
            return image.transpose(order) * np.uint8(obs[0])

        def make():
            return TransformObservation(TimeLimit(Counter(9), 3), show, space)

        options |= {"depths": [2], "nsteps": 4, "seed": 0, "frame_stack": 2}
        return learn(network="impala", env=SyncVectorEnv([make] * 2), total_timesteps=16, **options)

    first, last = trained((2, 0, 1), log_dir=tmp_path), trained((0, 1, 2))
    assert_same_arrays(first.get_weights(), last.get_weights())
    stack = np.concatenate([image, image], axis=-1)[None]
    assert load_model(tmp_path).value(np.moveaxis(stack, -1, 1)) == last.value(stack)


def test_an_environment_without_a_time_limit_is_capped_and_says_so(tmp_path, monkeypatch):
    flags = ("--num_envs", 1, "--nsteps", 8, "--total_timesteps", 8, "--seed", 0)
    call("train", "--env_name", "CliffWalking-v1", *flags, "--log_dir", tmp_path)
    monkeypatch.setattr(episodes, "STEP_CAP", 50)
    for more, cap in (((), 50), (("--max_steps", 7), 7)):
        flags = ("--episodes", 2, "--deterministic", "--json", tmp_path / "out.json", *more)
        assert "2 of 2 episodes were cut off" in call("evaluate", tmp_path, *flags).stderr
        [result] = json.loads((tmp_path / "out.json").read_text())["results"]
        assert (result["mean_length"], result["capped_episodes"]) == (cap, 2)


@pytest.mark.parametrize("name", ["CartPole-v1", "Pendulum-v1", "FrozenLake-v1", "Blackjack-v1"])
def test_games_are_restored_in_mid_episode(name):
    first, second = (make_env(EnvConfig(env_name=name), 3, seed) for seed in (1, 2))

    def play(games):
        rng, seen = np.random.default_rng(0), []
        for _ in range(150):
            actions = (
                rng.normal(size=(3, 1)) if games.spaces.continuous else rng.integers(2, size=3)
            )
            seen.append([part.tolist() for part in (*games.step(actions), games.obs)])
        return seen

    play(first)
    state = first.export_state()
    assert second.restore_state(state)
    assert play(first) == play(second)
    assert not second.restore_state(state | {"frames": state["frames"] + 1})


def test_images_get_impala_and_other_observations_are_refused_by_it():
    def shown_as(space):
        shown = partial(
            TransformObservation, func=lambda _: space.sample(), observation_space=space
        )
        return SyncVectorEnv([lambda: shown(Counter(3))] * 2)

    options = {"network": "impala", "depths": [2], "total_timesteps": 8, "nsteps": 4}
    model = learn(env=shown_as(spaces.Dict(rgb=spaces.Box(0, 255, (5, 7, 1), "u1"))), **options)
    assert model.step(np.zeros((3, 5, 7, 1)))[0].shape == (3, 2)
    with pytest.raises(ValueError, match="needs uint8"):
        learn(env=shown_as(spaces.Box(0, 1, (5, 7, 1))), **options)


def test_observation_statistics_are_saved_and_then_frozen(tmp_path):
    options = {"network": "mlp", "total_timesteps": 24, "nsteps": 6, "normalize_obs": True}
    model = learn(env=counters(), eval_env=counters(), log_dir=tmp_path, lr=0, **options)
    assert float(rows(tmp_path / "progress.csv")[0]["loss/approxkl"]) < 1e-12
    weights, seen = latest(tmp_path).weights, [0, 1] * 6 + [0, 1, 2] * 4
    found = [weights[f"obs/{name}"].item() for name in ("mean", "variance", "count")]
    assert found == pytest.approx([np.mean(seen), np.var(seen), 24], abs=2e-4)
    loaded, raw = load_model(tmp_path), np.array([[0.0], [2], [1e3], [1e6]])
    values = loaded.value(raw)
    assert values[2] == values[3] != values[1]  # clipped at 10 deviations
    loaded.step(raw)
    np.testing.assert_array_equal([loaded.value(raw), model.value(raw)], [values] * 2)


@pytest.mark.shared_ranks
@pytest.mark.filterwarnings("ignore:.*Overriding environment")
@pytest.mark.usefixtures("evaluate_as_validation")
def test_everything_at_once_resumes_exactly_and_is_evaluated_and_rendered(tmp_path, monkeypatch):
    (tmp_path / "mine.py").write_text(
        "import gymnasium\n"
        "gymnasium.register('Short-v0', gymnasium.spec('Pendulum-v1').entry_point, None, False, 11)"
    )
    game = ["--env_name", "mine:Short-v0"]
    flags = shlex.split(
        "--num_envs 2 --nsteps 8 --nminibatches 2 --seed 1 --test_worker_interval 3 --lstm 4 "
        "--frame_stack 2 --normalize_obs --regularizer l2 --eval_interval 2 --eval_episodes 2 "
        "--total_timesteps 64 --save_interval 2 --resume --log_dir"
    )
    monkeypatch.setenv("SDL_VIDEODRIVER", "dummy")
    options = {"cwd": tmp_path}
    call("train", *game, *flags, "whole", ranks=3, **options)
    cut_back(tmp_path / "whole", 2, tmp_path / "cut")
    for argv in (("train", *flags, "cut"), ("evaluate", "cut")):
        assert "never imports code" in call(*argv, code=2, **options).stderr
    assert "not exact" not in call("train", *game, *flags, "cut", ranks=3, **options).stderr
    assert_same_run(tmp_path / "cut", tmp_path / "whole")
    stored = latest(tmp_path / "cut")
    assert stored.settings["network"] == "mlp"
    assert stored.weights["obs/count"] == pytest.approx(2 * 64, abs=1e-3)  # both learners' steps

    outputs = ("--episodes", 2, "--seed", 1, "--json", "out.json", "--csv", "out.csv")
    call("evaluate", "cut", *game, *outputs, **options)
    [result] = json.loads((tmp_path / "out.json").read_text())["results"]
    logged = float(rows(tmp_path / "cut" / "progress.csv")[-1]["eval_eprewmean"])
    assert (result["mean_return"], result["win_rate"]) == (pytest.approx(logged), None)
    call("render", "cut", *game, **options)
    with av.open(str(tmp_path / "agent.mp4")) as film:
        assert [frame.width for frame in film.decode(video=0)] == [832] * 11
    assert "needs IMPALA's blocks" in call("dropout", "cut", *game, code=2, **options).stderr


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(("name", "goal"), [("CartPole-v1", 475), ("Pendulum-v1", -250)])
def test_the_manuals_commands_reach_their_goals(tmp_path, name, goal, seed):
    page = (ROOT / "docs" / "gymnasium.md").read_text().replace("\\\n", "")
    flags = shlex.split(re.search(rf"train-procgen train (--env_name {name} .*)", page)[1])
    run(command("train", *flags, "--seed", seed, "--log_dir", "run"), cwd=tmp_path)
    run(command("evaluate", "run", "--episodes", 100, "--json", "out.json"), cwd=tmp_path)
    [result] = json.loads((tmp_path / "out.json").read_text())["results"]
    print(name, seed, result["mean_return"])
    assert result["mean_return"] >= goal
