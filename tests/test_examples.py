"""The methods in examples/: what each computes, and that they run and resume on three ranks."""

import ast
import json

import batch_norm
import numpy as np
import pytest
from dcpg import DCPG
from epsilon_greedy import EpsilonGreedy
from growing_levels import GrowingLevels
from inverse_dynamics import InverseDynamics
from mixreg import MixReg
from no_repeat import Remember
from pqn import PQN
from rad import ColourCutout
from reference import ONE_RANK, as_batch, relative_error
from rnd import RND
from scipy.special import log_softmax, softmax
from sticky_actions import Sticky
from support import ROOT, assert_same_run, call, cut_back, latest, needs_procgen, rows, train
from toys import SMALL, ColourGame, addon, gradient_of, joined, make_agent, make_trainer

import train_procgen
from train_procgen import EnvWrapper
from train_procgen.envs.factory import adapt
from train_procgen.envs.procgen import make_procgen
from train_procgen.networks.spec import CUSTOM, NetworkSpec
from train_procgen.settings.environment import EnvConfig

pytestmark = needs_procgen
EXAMPLES = ROOT / "examples"
STARPILOT = {"env_name": "starpilot", "num_envs": 2, "nsteps": 8, "nminibatches": 2}
FLAGS = {
    "rad": "--addon rad:RAD",
    "mixreg": "--addon mixreg:MixReg",
    "rnd": "--addon rnd:RND",
    "inverse_dynamics": "--addon inverse_dynamics:InverseDynamics",
    "sticky_actions": "--addon sticky_actions:StickyActions",
    "growing_levels": "--addon growing_levels:GrowingLevels",
    "epsilon_greedy": "--addon epsilon_greedy:EpsilonGreedy",
    "no_repeat": "--addon no_repeat:NoRepeat",
    "lion": "--optimizer lion:Lion",
    "hl_gauss": "--algorithm hl_gauss:HLGauss",
    "pqn": "--algorithm pqn:PQN",
    "dcpg": "--algorithm dcpg:DCPG --ppg_policy_iterations 2 --ppg_aux_epochs 1",
    "batch_norm": "--network batch_norm:trunk --depths 16 32 32",
    "layer_norm": "--network layer_norm:trunk --depths 16 16",
}


def test_each_uses_public_names_only():
    assert {path.stem for path in EXAMPLES.glob("*.py")} == FLAGS.keys()
    for path in EXAMPLES.glob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom) and "train_procgen" in node.module:
                assert {alias.name for alias in node.names} <= set(train_procgen.__all__)
            if isinstance(node, ast.Attribute) and node.attr != "__init__":
                assert not node.attr.startswith("_")


TOGETHER = " ".join(
    f for name, f in FLAGS.items() if name not in ("pqn", "dcpg") and "--network" not in f
)


@pytest.mark.shared_ranks
@pytest.mark.parametrize(
    "method",
    [
        pytest.param(TOGETHER, id="all but the trunks"),
        *(pytest.param(flags, id=name, marks=pytest.mark.slow) for name, flags in FLAGS.items()),
    ],
)
def test_they_resume_exactly_on_two_learners_with_a_test_worker(tmp_path, method):
    flags = (*method.split(), "--test_worker_interval", 3, "--save_interval", 2, "--resume")
    options = {"cwd": EXAMPLES, "ranks": 3}
    assert train(tmp_path / "whole", 3, *flags, **options).stderr == ""
    assert (
        train(cut_back(tmp_path / "whole", 2, tmp_path / "cut"), 3, *flags, **options).stderr == ""
    )
    assert_same_run(tmp_path / "cut", tmp_path / "whole")
    assert len(latest(tmp_path / "cut").settings["addon"] or ()) == method.count("--addon")


def test_rad_paints_one_rectangle_per_environment_and_rollout():
    env = make_procgen(EnvConfig(env_name="starpilot"), 3, 0)
    cutout, draws = ColourCutout(env, np.random.default_rng(0), period=4), []
    for _ in range(8):
        sizes, colours = cutout.state["sizes"], cutout.state["colours"]
        for frame, shown, (h, w), colour in zip(env.obs, cutout.obs, sizes, colours, strict=True):
            inside = np.zeros((64, 64), bool)
            inside[12 + h : 12 + 2 * h, 24 + w : 24 + 2 * w] = True
            assert 7 <= min(h, w) <= max(h, w) <= 21 and (shown[inside] == colour).all()
            assert (shown[~inside] == frame[~inside]).all() and (shown != frame).any()
        draws.append(colours.tobytes())
        cutout.step(np.zeros(3, int))
    assert draws == [draws[0]] * 4 + [draws[4]] * 4 and draws[0] != draws[4]


@pytest.mark.xla
def test_mixreg_blends_pairs_before_standardizing_on_every_path():
    batch, config = as_batch(), {"addon": [MixReg]}
    mixed = MixReg(make_agent(spec=SMALL).worker.config).transform(batch, np.random.default_rng(0))
    rng = np.random.default_rng(0)
    partners, weights = rng.permutation(32), rng.beta(0.2, 0.2, 32)
    for row, (partner, weight) in enumerate(zip(partners, weights, strict=True)):
        for name in ("obs", "neglogps", "values", "returns", "advantages"):
            expected = weight * batch[name][row] + (1 - weight) * batch[name][partner]
            np.testing.assert_allclose(mixed[name][row], expected, atol=1e-4)
        assert mixed["actions"][row] == batch["actions"][row if weight > 0.5 else partner]

    plain, same_stream = make_agent(spec=SMALL), make_agent(spec=SMALL, config=config).addons[0]
    expected = joined(gradient_of(plain, same_stream.transform(batch, same_stream.rng))[0])
    for path, size in (("direct", 5), ("xla", None)):
        agent = make_agent(path, spec=SMALL, config=config, microbatch_size=size)
        assert relative_error(joined(gradient_of(agent, batch)[0]), expected) < 1e-4
    assert relative_error(joined(gradient_of(plain, batch)[0]), expected) > 0.01


@pytest.mark.long
def test_rnd_rewards_the_predictors_error_and_leaves_the_logged_return_alone():
    config = STARPILOT | {"lr": 0, "nsteps": 64}
    trainer = make_trainer(
        "direct", config | {"addon": [RND], "rnd_coef": 2, "rnd_lr": 1e-3}, spec=SMALL
    )
    plain, [rnd] = make_trainer("direct", config, spec=SMALL), trainer.agent.addons
    frames = ONE_RANK["obs"][:8]
    error = np.square(rnd.predictor(frames) - rnd.target(frames)).mean(1).reshape(2, 4)
    rewards = rnd.rewards({"next_obs": frames.reshape(2, 4, 64, 64, 3), "rewards": np.ones((2, 4))})
    np.testing.assert_allclose(rewards, 1 + 2 * error / error.mean(), rtol=1e-4)

    target = rnd.target(frames)
    updates, theirs = ([each.run_update() for _ in range(3)] for each in (trainer, plain))
    assert updates[-1]["eprewmean"] == theirs[-1]["eprewmean"]  # the same frozen policy
    assert updates[-1]["loss/value_loss"] != theirs[-1]["loss/value_loss"]
    assert updates[-1]["loss/rnd"] < 0.7 * updates[0]["loss/rnd"]
    np.testing.assert_array_equal(rnd.target(frames), target)


def test_inverse_dynamics_is_a_cross_entropy_that_trains_the_head_and_the_trunk():
    agent = make_agent(spec=SMALL, config={"addon": [InverseDynamics], "inverse_coef": 2})
    batch = as_batch() | {"next_obs": ONE_RANK["obs"][::-1].copy(), "dones": np.arange(32) < 8}
    gradient, terms = gradient_of(agent, batch)
    latents = [agent.worker.network({"obs": batch[name]}).latent for name in ("obs", "next_obs")]
    logps = log_softmax(agent.addons[0].head(np.hstack(latents)), axis=1)
    assert terms[-1] == pytest.approx(-logps[np.arange(32), batch["actions"]][8:].sum() / 32)
    expected = 2 * (np.exp(logps) - np.eye(15)[batch["actions"]])[8:].sum(0) / 32
    np.testing.assert_allclose(gradient["parts/inverse_3/bias"], expected, atol=1e-5)
    plain = gradient_of(make_agent(spec=SMALL), batch)[0]
    assert relative_error(gradient["layer_0/kernel"], plain["layer_0/kernel"]) > 1e-3
    np.testing.assert_allclose(gradient["pi/w"], plain["pi/w"], atol=1e-6)


class Recorder(EnvWrapper):
    def step(self, actions):
        self.state["actions"] = actions
        return self.env.step(actions)


def test_sticky_actions_repeat_at_their_rate_but_never_across_episodes():
    rng = np.random.default_rng(0)
    inner = Recorder(make_procgen(EnvConfig(env_name="starpilot"), 8, 0), rng)
    env, previous, repeats = Sticky(inner, rng, 0.25), np.full(8, -1), []
    for _ in range(500):
        wanted = (previous + 1) % 15  # never the previous action
        _, dones = env.step(wanted)
        taken = inner.state["actions"]
        assert ((taken == wanted) | (taken == previous)).all() and (taken >= 0).all()
        repeats += list((taken == previous)[previous >= 0])
        previous = np.where(dones, -1, taken)
    assert len(repeats) < 8 * 499 and np.mean(repeats) == pytest.approx(0.25, abs=0.03)


def test_growing_levels_plays_the_first_levels_and_more_with_each_update():
    seen = []
    spy = addon(needs=("level_seeds",), after_update=lambda _, r: seen.append(r["level_seeds"]))
    config = STARPILOT | {"addon": [GrowingLevels, spy], "start_level": 100, "num_levels": 4}
    config |= {"num_envs": 8, "nsteps": 128, "levels_per_update": 2, "noptepochs": 1}
    trainer = make_trainer("direct", config, spec=NetworkSpec("mlp", latent=2), microbatch_size=512)
    assert [trainer.run_update()["curriculum/levels"] for _ in range(3)] == [1, 3, 4]
    first, second, third = (set(levels.ravel()) for levels in seen)
    assert first == {100} < second <= {100, 101, 102} and third <= {100, 101, 102, 103}


def test_epsilon_greedy_acts_records_and_trains_with_one_mixture():
    seen = []
    spy = addon(after_update=lambda _, rollout: seen.append(rollout))
    config = {"addon": [EpsilonGreedy, spy], "epsilon": 0.6, "epsilon_decay": 0.5, "lr": 0}
    config |= {"num_envs": 64, "nsteps": 32, "nminibatches": 1, "noptepochs": 1}
    spec, game = NetworkSpec("mlp", (1, 1, 3), 3, latent=2), adapt(ColourGame(64, side=1))
    trainer = make_trainer("direct", config, game, spec=spec, microbatch_size=2048)
    network, bias = trainer.agent.worker.network, np.float32([4, 0, -4])
    network.set_weights(network.get_weights() | {"pi/w": np.zeros((2, 3), "f4"), "pi/b": bias})
    for epsilon in (0.6, 0.3, 0.15):
        columns, mixture = trainer.run_update(), (1 - epsilon) * softmax(bias) + epsilon / 3
        actions = seen[-1]["actions"]
        np.testing.assert_allclose(seen[-1]["neglogps"], -np.log(mixture)[actions], atol=1e-5)
        errors = np.bincount(actions.ravel()) / actions.size - mixture
        assert (abs(errors) < 4 * np.sqrt(mixture * (1 - mixture) / actions.size)).all()
        assert columns["loss/policy_entropy"] == pytest.approx(-mixture @ np.log(mixture), abs=1e-5)
        assert columns["loss/approxkl"] < 1e-10


@pytest.mark.usefixtures("evaluate_as_validation")
def test_an_agent_is_scored_only_inside_the_wrappers_that_it_needs(tmp_path):
    sticky = ("--addon", "sticky_actions:StickyActions")
    flags = ("--sticky_probability", 0.9, "--eval_interval", 1, "--eval_episodes", 2)
    train(tmp_path, 1, *sticky, "rad:RAD", *flags, cwd=EXAMPLES)
    for name in ("evaluate", "dropout", "render"):
        assert f"pass {' '.join(sticky)}" in call(name, tmp_path, code=2, cwd=tmp_path).stderr

    def length(*flags):
        outputs = ("--episodes", 2, "--seed", 7, "--precision", "float32", "--json", tmp_path / "o")
        call("evaluate", tmp_path, *sticky, *flags, *outputs, cwd=EXAMPLES)
        return json.loads((tmp_path / "o").read_text())["results"][1]["mean_length"]

    logged = float(rows(tmp_path / "progress.csv")[0]["eval_eplenmean"])
    assert length() == logged != length("--sticky_probability", 0)
    assert latest(tmp_path).settings["part_options"] == {"sticky_probability": 0.9}


@pytest.mark.long
def test_batch_norm_moves_its_statistics_toward_the_minibatchs():
    agent = make_agent(spec=NetworkSpec(CUSTOM), config={"network": batch_norm.trunk})
    first = agent.worker.network.trunk.module.layer.layers[2]
    convolved = first(ONE_RANK["obs"] / np.float32(255)).numpy()
    agent.algorithm.learner.step(as_batch(), lr=0)
    weights = agent.worker.network.get_weights()
    np.testing.assert_allclose(
        weights["trunk_3/moving_mean"], 0.1 * convolved.mean((0, 1, 2)), atol=1e-5
    )
    variances = convolved.reshape(2, -1, 16).var(1).mean(0)  # of two micro-batches
    np.testing.assert_allclose(weights["trunk_4/moving_variance"], 0.9 + 0.1 * variances, atol=1e-5)


def test_no_repeat_remembers_each_episodes_tries_by_frame():
    game = make_procgen(EnvConfig(env_name="maze", num_levels=1), 2, 0)
    env, zeros = Remember(game, np.random.default_rng(0), 3.0), np.zeros((2, 15))
    for actions in ([4, 9], [4, -1]):  # the first two do nothing in Maze, and -1 ends the episode
        env.logits(zeros.copy())
        env.step(np.array(actions))
    np.testing.assert_array_equal(env.logits(zeros.copy()), [-6 * np.eye(15)[4], zeros[0]])


def test_pqn_has_the_returns_of_q_lambda_and_acts_epsilon_greedily():
    config = {"algorithm": PQN, "gamma": 0.5, "lam": 0.25}
    pqn = make_agent(spec=SMALL, config=config).algorithm
    rollout = {"rewards": np.array([[1.0, 2, 3]]), "dones": np.array([[False, True, False]])}
    rollout["logits"] = rollout["next_logits"] = np.array([[[8.0, 0], [0, 5], [4, 6]]])
    assert pqn.advantages(rollout)["returns"].tolist() == [[1 + 0.5 * (0.25 * 2 + 0.75 * 8), 2, 6]]
    pqn.state["steps"] = 25_000
    logits = pqn.wrap_env(None, None).logits(np.array([[0.0, 2, 1, 1]]))
    np.testing.assert_allclose(softmax(logits), [[0.125, 0.625, 0.125, 0.125]])


@pytest.mark.learning
def test_pqn_learns_and_its_stored_agent_plays_greedily(tmp_path):
    small = {"network": "mlp", "nsteps": 4, "lr": 0.01, "pqn_decay_steps": 1000, "seed": 0}
    train_procgen.learn(
        env=ColourGame(side=1), algorithm=PQN, total_timesteps=2000, log_dir=tmp_path, **small
    )
    lit = 255 * np.eye(3, dtype=np.uint8).repeat(20, axis=0)[:, None, None]
    assert (
        train_procgen.load_model(tmp_path).step(lit)[0].tolist() == np.arange(3).repeat(20).tolist()
    )


def test_dcpg_fits_the_returns_only_in_its_auxiliary_phase():
    agent = make_agent(spec=SMALL, config={"algorithm": DCPG})
    batch = as_batch() | {"old_logits": np.zeros((32, 15), np.float32)}
    values = agent.policy.forward({"obs": batch["obs"]})[1]
    terms, gradients = agent.learners["policy"].probe(batch)
    assert terms["value_drift"] == pytest.approx(
        np.square(values - batch["values"]).mean() / 2, 1e-4
    )
    assert gradients["vf/b"] == pytest.approx((values - batch["values"]).mean(), abs=1e-5)
    terms, gradients = agent.learners["aux"].probe(batch)
    assert terms["loss"] == pytest.approx(terms["aux_kl"] + terms["aux_value_loss"])
    assert gradients["vf/b"] == pytest.approx((values - batch["returns"]).mean(), abs=1e-5)
    assert gradients.keys() == SMALL.shapes().keys()
