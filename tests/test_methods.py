"""Networks, optimisation and regularisers beyond the baseline, against their definitions."""

from functools import partial

import numpy as np
import pytest
from parts import ColourGame, make_agent
from reference import ONE_RANK, minibatch, relative_error, seeded_weights
from scipy import special, stats
from support import latest, rows

from train_procgen import learn, load_model
from train_procgen.config.algorithm import PPOConfig
from train_procgen.config.presets import A2C
from train_procgen.networks.actions import Categorical, Gaussian
from train_procgen.networks.spec import NetworkSpec
from train_procgen.parallel.backend import tf
from train_procgen.parallel.stopping import never
from train_procgen.ppo2.losses import Targets, ppo_loss
from train_procgen.ppo2.regularizers import random_crop

SMALL = NetworkSpec(depths=(3,), latent=4)
quickly = partial(learn, network="mlp", nsteps=8, seed=0, log_interval=1)


def test_impoola_is_impala_with_its_dense_layer_spread_over_space():
    spec = NetworkSpec("impoola", depths=(4, 32, 32), latent=6)
    weights = seeded_weights(spec)
    assert weights["layer_15/kernel"].shape == (32, 6)
    spread = weights | {"layer_15/kernel": np.tile(weights["layer_15/kernel"], (64, 1)) / 64}
    impala = make_agent(spec=NetworkSpec(depths=spec.depths, latent=6), weights=spread)
    expected = impala.engine.forward(ONE_RANK["obs"][:4], None)
    for path in ("direct", "winograd"):
        found = make_agent(path, spec=spec, weights=weights).engine.forward(
            ONE_RANK["obs"][:4], None
        )
        np.testing.assert_allclose(found, expected, atol=2e-5)


def test_rmsprop_starts_at_one_and_has_epsilon_inside_the_root():
    config = PPOConfig(optimizer="rmsprop", max_grad_norm=None)
    agent = make_agent(spec=NetworkSpec("mlp", (1,), 2, latent=1), config=config)

    def flat():
        return np.concatenate([w.ravel() for w in agent.policy.get_weights().values()])

    expected, square = flat().astype(float), 1.0
    for gradient in np.random.default_rng(0).normal(0, 1e-3, (1200, len(expected))):
        agent.optimizer.apply(gradient.astype("f4"), 0.01)
        square = 0.99 * square + 0.01 * gradient**2
        expected -= 0.01 * gradient / np.sqrt(square + 1e-5)
    np.testing.assert_allclose(flat(), expected, atol=1e-4)


def test_a2c_has_the_plain_loss_and_learns(tmp_path):
    config = PPOConfig.pick(A2C)
    old = Targets(tf.constant([0]), *map(tf.constant, ([3.0], [2.0], [0.0], [9.0])))
    loss, _ = ppo_loss(Categorical(), tf.zeros([1, 2]), tf.constant([1.0]), old, 0.2, config)
    assert float(loss[0]) == pytest.approx(3 * np.log(2) - 0.01 * np.log(2) + 0.5 * 1**2)

    settings = A2C | {"lr": 0.05}
    quickly(env=ColourGame(side=1), total_timesteps=80 * 300, log_dir=tmp_path, **settings)
    log = rows(tmp_path / "progress.csv")
    assert float(log[-1]["eprewmean"]) > 0.9
    assert [float(row["misc/lr"]) for row in log] == pytest.approx(
        0.05 * np.arange(300, 0, -1) / 300
    )
    assert {row["misc/cliprange"] for row in log} == {"0.2"}
    assert float(log[0]["loss/policy_loss"]) > 0.3  # standardised advantages would make it 0
    assert latest(tmp_path).optimizer.keys() == {"step", "mean_square"}


@pytest.mark.parametrize(("target", "steps"), [(1e-12, 1), (1e3, 16)])
def test_target_kl_ends_the_epochs(tmp_path, target, steps):
    quickly(env=ColourGame(side=1), total_timesteps=256, target_kl=target, log_dir=tmp_path)
    assert [int(r["misc/optimizer_steps"]) for r in rows(tmp_path / "progress.csv")] == [steps] * 2
    assert latest(tmp_path).optimizer["step"] == 2 * steps


def test_gaussian_actions_agree_with_scipy():
    means, stds = np.array([0.5, -2]), np.array([0.3, 2])
    logits = np.tile(np.concatenate([means, np.log(stds)]), (20_000, 1)).astype("f4")
    actions, neglogps = Gaussian().draw(logits, np.random.default_rng(0))
    np.testing.assert_allclose([actions.mean(0), actions.std(0)], [means, stds], atol=0.05)
    exact = stats.norm(means, stds)
    logps, entropy = Gaussian().judge(tf.constant(logits), actions)
    np.testing.assert_allclose([logps, -neglogps], [exact.logpdf(actions).sum(1)] * 2, atol=1e-4)
    np.testing.assert_allclose(entropy, exact.entropy().sum(), atol=1e-5)
    sampled = np.mean(-neglogps - stats.norm.logpdf(actions).sum(1))
    assert float(Gaussian().kl(logits[:1], 0 * logits[:1])[0]) == pytest.approx(sampled, abs=0.15)


def test_a_crop_is_a_window_on_the_frame_with_its_edge_repeated():
    frames, seeds = ONE_RANK["obs"][:3], np.array([[0, 24], [12, 12], [28, 7]], np.int32)
    padded = np.pad(frames, [(0, 0), (12, 12), (12, 12), (0, 0)], "edge")
    expected = [
        frame[y : y + 64, x : x + 64] for frame, (y, x) in zip(padded, seeds % 25, strict=True)
    ]
    np.testing.assert_array_equal(random_crop(tf.constant(frames), tf.constant(seeds)), expected)


def buffer(path="direct", size=16, **settings):
    config, weights = PPOConfig(**settings), seeded_weights(SMALL)
    agent = make_agent(path, spec=SMALL, weights=weights, config=config, microbatch_size=size)
    obs, returns, _, actions, values, neglogps = minibatch()
    seeds = np.random.default_rng(0).integers(2**31, size=(32, 2), dtype=np.int32)
    targets = Targets.of(returns, actions, values, neglogps)._replace(seeds=seeds)
    flat = agent.engine.gradient(agent.engine.stage(obs), np.arange(32), targets, 0.2, never)
    return np.asarray(flat), agent, seeds


def test_l2_adds_the_weighted_kernels_to_the_gradient():
    plain, with_l2 = buffer()[0], buffer(size=5, regularizer="l2", regularizer_coef=0.5)[0]
    kernels = np.concatenate([w.ravel() * (w.ndim > 1) for w in seeded_weights(SMALL).values()])
    np.testing.assert_allclose(with_l2[:-6] - plain[:-5], 0.5 * kernels, atol=1e-5)
    assert with_l2[-1] == pytest.approx(np.square(kernels).sum() / 2, rel=1e-5)


def test_drac_is_the_papers_two_terms_on_every_path():
    flat, agent, seeds = buffer(size=5, regularizer="drac")
    cropped = random_crop(tf.constant(ONE_RANK["obs"]), seeds).numpy()
    (p, v, _), (q, w, _) = (agent.look(x, None, None) for x in (ONE_RANK["obs"], cropped))
    kl = stats.entropy(special.softmax(p, 1), special.softmax(q, 1), axis=1)
    assert flat[-1] == pytest.approx(np.mean(kl + (v - w) ** 2), rel=1e-3)
    value_bias = flat[-7] - buffer()[0][-6]  # the uncropped value is a fixed target
    assert value_bias == pytest.approx(0.1 * 2 * np.mean(w - v), rel=1e-2)
    assert relative_error(buffer("xla", None, regularizer="drac")[0], flat) < 1e-4


def toward_action_zero(batch):
    return -tf.nn.log_softmax(batch.logits)[:, 0]


def test_ones_own_term_steers_is_logged_and_is_never_imported(tmp_path):
    options = {"regularizer": [toward_action_zero, "l2"], "regularizer_coef": [20, 0], "lr": 0.01}
    model = quickly(env=ColourGame(side=1), total_timesteps=512, log_dir=tmp_path, **options)
    frames = ColourGame(100, side=1).observe()[1]["rgb"]
    assert (model.step(frames)[0] == 0).mean() > 0.9
    terms = [float(row["loss/toward_action_zero"]) for row in rows(tmp_path / "progress.csv")]
    assert terms[-1] < 0.1 < terms[0]

    zeros = np.zeros(100)
    batch = (0, 0.2, frames, zeros, None, zeros, zeros, zeros)
    with pytest.raises(ValueError, match="test_methods:toward_action_zero again"):
        load_model(tmp_path).train(*batch)
    assert len(load_model(tmp_path, regularizer=toward_action_zero).train(*batch)) == 5
    with pytest.raises(ValueError, match="not builtins:sum"):
        load_model(tmp_path, regularizer=sum)
    with pytest.raises(ValueError, match="one for each sample, not shape"):
        quickly(env=ColourGame(side=1), total_timesteps=128, regularizer=lambda b: b.logits)
