"""The commands as functions, and a model's logits, gradients and export."""

import json
import signal
import time

import gymnasium
import numpy as np
import pytest
from reference import ONE_RANK, minibatch
from sticky_actions import StickyActions
from support import (
    assert_same_arrays,
    assert_same_run,
    call,
    latest,
    needs_procgen,
    python,
    rows,
    run,
    train,
)
from toys import make_agent, model_around, outputs_of, small_network

from train_procgen import Addon, evaluate_policy, learn, load_model, run_experiment
from train_procgen.envs.procgen import make_procgen
from train_procgen.networks.spec import CUSTOM, NetworkSpec
from train_procgen.runtime.backend import tf
from train_procgen.settings.environment import EnvConfig

pytestmark = needs_procgen
TINY = {"env_name": "starpilot", "distribution_mode": "easy", "num_levels": 200, "num_envs": 2}
TINY |= {"nsteps": 16, "nminibatches": 2, "noptepochs": 1, "seed": 7, "depths": (2, 2)}
TINY |= {"precision": "float32"}


def test_run_experiment_is_the_train_command(tmp_path):
    train(tmp_path / "command", 2)
    handler = signal.getsignal(signal.SIGTERM)
    run_experiment(log_dir=tmp_path / "function", total_timesteps=32, **TINY)
    again = {"log_dir": tmp_path / "function", "resume": True, "total_timesteps": 64}
    for model in (run_experiment(**again), run_experiment(**again)):  # then it is complete
        assert_same_arrays(model.get_weights(), latest(tmp_path / "command").weights)
    assert_same_run(tmp_path / "function", tmp_path / "command")
    assert signal.getsignal(signal.SIGTERM) == handler
    for bad, words in (
        ({"lr": 1}, r"^resume cannot alter .* lr 1.0"),
        ({"lr": abs}, "lr_schedule"),
    ):
        with pytest.raises(ValueError, match=words):
            run_experiment(**again | bad)


def test_the_time_limit_ends_with_the_run(tmp_path, monkeypatch):
    model = run_experiment(log_dir=tmp_path, total_timesteps=32, max_hours=1, **TINY)
    later = time.time() + 7200
    monkeypatch.setattr(time, "time", lambda: later)
    before = model.get_weights()["pi/w"]
    model.train(1e-3, 0.2, *minibatch(slice(4)))
    assert (model.get_weights()["pi/w"] != before).any()


def test_ctrl_c_saves_the_run_and_reaches_the_caller(tmp_path):
    class PressCtrlC(Addon):
        def after_update(self, rollout):
            signal.raise_signal(signal.SIGINT)

    with pytest.raises(KeyboardInterrupt):
        run_experiment(log_dir=tmp_path, addon=PressCtrlC, **TINY)
    assert latest(tmp_path).update == 1


def test_evaluate_policy_returns_what_evaluate_reports_with_trajectories(tmp_path):
    model = run_experiment(log_dir=tmp_path / "run", total_timesteps=32, **TINY)
    flags = ("--episodes", 2, "--precision", "float32", "--json", "out.json", "--csv", "out.csv")
    call("evaluate", tmp_path / "run", *flags, "--trajectories", "data", cwd=tmp_path)
    report = evaluate_policy(tmp_path / "run", episodes=2, precision="float32")
    assert report.pop("episodes") and report == json.loads((tmp_path / "out.json").read_text())
    assert (
        "empty folder"
        in call("evaluate", "run", "--trajectories", "data", code=2, cwd=tmp_path).stderr
    )

    episodes = evaluate_policy(model, episodes=2, trajectories=True)["episodes"]
    for episode, row in zip(episodes, rows(tmp_path / "out.csv"), strict=True):
        steps, written = episode["trajectory"], dict(np.load(tmp_path / "data" / row["trajectory"]))
        assert written.pop("game") == "starpilot" and set(steps["level_seeds"]) == {
            episode["level"]
        }
        assert_same_arrays(steps, written)
        assert (steps["rewards"].sum(), len(steps["obs"])) == (
            float(row["return"]),
            episode["length"],
        )
        env = make_procgen(EnvConfig.pick(TINY).on_levels(episode["level"], 1), 1, 0)
        for obs, action, reward in zip(
            steps["obs"], steps["actions"], steps["rewards"], strict=True
        ):
            assert (env.obs[0] == obs).all() and env.step(action[None])[0] == reward


def test_a_model_brings_its_own_code_to_evaluate_policy(tmp_path):
    own = {"network": small_network, "addon": StickyActions}
    settings = TINY | own | {"depths": None, "sticky_probability": 0.5}
    model = run_experiment(log_dir=tmp_path, total_timesteps=32, **settings)
    options = {"episodes": 1, "max_steps": 30, "precision": "float32"}
    by_model, by_path = (
        evaluate_policy(model, **options),
        evaluate_policy(tmp_path, **options, **own),
    )
    assert [e["return"] for e in by_model["episodes"]] == [e["return"] for e in by_path["episodes"]]
    assert by_model["method"]["addons"] == ["sticky_actions:StickyActions"]
    with pytest.raises(ValueError, match="pass addon sticky_actions:StickyActions again"):
        evaluate_policy(load_model(tmp_path, network=small_network))


@pytest.mark.parametrize("path", ["direct", "native"])
def test_forward_agrees_with_step_and_is_differentiable_in_the_frames(path):
    agent, obs = make_agent(path, spec=NetworkSpec(depths=(16, 16), latent=8)), ONE_RANK["obs"][:2]
    model, frames = model_around(agent), tf.constant(obs, tf.float32)
    with tf.GradientTape() as tape:
        tape.watch(frames)
        logits, values, features = model.forward(frames)
    np.testing.assert_allclose(np.c_[logits, values], outputs_of(agent, obs), atol=1e-5)
    actions, _, _, neglogps = model.step(obs, deterministic=True)
    assert features.shape == (2, 8) and (actions == np.argmax(logits, 1)).all()
    np.testing.assert_allclose(neglogps, -np.max(tf.nn.log_softmax(logits), 1), atol=1e-5)
    saliency = tape.gradient(values, frames).numpy()
    step = 0.05 * saliency / np.abs(saliency).max()
    change = (model.forward(obs + step).values - model.forward(obs - step).values) / 2
    np.testing.assert_allclose(change, (saliency * step).sum((1, 2, 3)), rtol=0.05)


RUN_EXPORTS = """
import sys
sys.modules["train_procgen"] = None
import numpy as np, tensorflow as tf
for name in sys.argv[1:]:
    case = dict(np.load(f"{name}.npz"))
    found = tf.saved_model.load(name)(*(case[k] for k in ("obs", "first") if k in case))
    for key in case.keys() - {"obs", "first"}:
        np.testing.assert_allclose(found[key], case[key], atol=2e-5)
        print(name, key)
"""


@pytest.mark.process
@pytest.mark.slow
def test_an_export_runs_without_this_package(tmp_path):
    own = make_agent(spec=NetworkSpec(CUSTOM), config={"network": small_network})
    options = {"total_timesteps": 16, "nsteps": 4, "nminibatches": 1, "normalize_obs": True}
    cases = {
        "impala": (
            model_around(make_agent("native", config={"algorithm": "ppg"})),
            ONE_RANK["obs"],
        ),
        "own": (model_around(own, network=small_network), ONE_RANK["obs"]),
        "lstm": (
            learn(network="mlp", env=gymnasium.make_vec("CartPole-v1", 2), lstm=3, **options),
            np.float32([[0.1, 0, -0.2, 1]]),
        ),
    }
    for name, (model, obs) in cases.items():
        first = {"first": np.ones((1, 6), "f4")} if name == "lstm" else {}
        _, values, states, _ = model.step(obs, *first.values())
        expected = {"values": values, "logits": model.forward(obs, *first.values()).logits}
        np.savez(
            tmp_path / name, obs=obs, **first, **expected, **({"states": states} if first else {})
        )
        model.export(tmp_path / name)
    assert len(run(python("-c", RUN_EXPORTS, *cases), cwd=tmp_path).stdout.splitlines()) == 7
    with pytest.raises(ValueError, match="something other than a SavedModel"):
        model.export(tmp_path)
