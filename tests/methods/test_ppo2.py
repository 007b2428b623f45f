"""PPO2's settings beyond the baseline, against their definitions."""

from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
from reference import SCALARS, minibatch
from support import latest, rows
from toys import SMALL, ColourGame, joined, make_agent, model_around

from train_procgen import learn
from train_procgen.errors import RunError
from train_procgen.methods.ppo2 import PPO2, gae
from train_procgen.networks.distributions import Categorical
from train_procgen.networks.spec import NetworkSpec
from train_procgen.runtime.backend import tf
from train_procgen.settings.presets import A2C
from train_procgen.settings.training import TrainConfig
from train_procgen.training.trainer import explained_variance

quickly = partial(learn, network="mlp", nsteps=8, seed=0, log_interval=1)


def terms_of(settings, value, **old):
    """The loss terms of one sample, for a uniform policy over two actions."""
    outputs = SimpleNamespace(policy=Categorical(tf.zeros([1, 2])), values=tf.constant([value]))
    batch = {name: tf.constant([number]) for name, number in (old | {"actions": 0}).items()}
    terms = PPO2(TrainConfig(**settings)).loss(outputs, batch | SCALARS)
    return {name: float(term[0]) for name, term in terms.items()}


def test_advantages_stop_at_an_episodes_end():
    rollout = {
        **{"rewards": [1.0, 2, 4], "values": [1.0, 1, 1], "next_values": [1.0, 1, 8]},
        **{"dones": [False, True, False], "final_values": [0.0, 0, 0]},
    }
    found = gae({name: np.array([row]) for name, row in rollout.items()}, 0.5, 0.5)
    assert found["advantages"].tolist() == [[0.75, 1, 7]]
    assert found["returns"].tolist() == [[1.75, 2, 8]]
    assert explained_variance(np.array([0.0, 1]), np.array([0.0, 2])) == 0.75


@pytest.mark.parametrize(("clip_vf", "expected"), [(True, 0.8**2 / 2), (False, 0.0)])
def test_value_clipping_can_be_turned_off(clip_vf, expected):
    terms = terms_of(
        {"clip_vf": clip_vf}, 1.0, advantages=0.0, returns=1.0, values=0.0, neglogps=0.0
    )
    assert terms["value_loss"] == pytest.approx(expected)


@pytest.mark.parametrize("path", ["direct", "xla"])
def test_a_non_finite_loss_never_reaches_the_weights(path):
    agent = make_agent(path, spec=SMALL)
    before, batch = joined(agent.worker.network.get_weights()), minibatch()
    batch[1] = np.where(np.arange(32) == 3, np.inf, batch[1])
    with pytest.raises(RunError, match="not finite"), np.errstate(all="ignore"):
        model_around(agent).train(5e-4, 0.2, *batch)
    np.testing.assert_array_equal(joined(agent.worker.network.get_weights()), before)
    state = agent.algorithm.learner.optimizer.export_state()
    assert state["step"] == 0 and not state["m"]["pi/w"].any()


def test_a_test_worker_reads_off_the_terms_that_the_loss_gives_at_unmoved_weights():
    pairs = []

    class Both(PPO2):
        def update(self, rollout):
            pairs.append((self.test_metrics(rollout), super().update(rollout)))
            return {}

    quickly(env=ColourGame(side=1), algorithm=Both, total_timesteps=128, lr=0, nminibatches=1)
    [(read_off, computed)] = pairs
    estimate = read_off.pop("loss/policy_entropy")  # from the 128 actions that were sampled
    assert estimate == pytest.approx(computed["loss/policy_entropy"], abs=0.01)
    assert len(read_off) == 4 and computed["loss/value_loss"] > 0.01
    assert read_off == pytest.approx({name: computed[name] for name in read_off}, abs=1e-5)


def test_rmsprop_starts_at_one_and_has_epsilon_inside_the_root():
    config = {"optimizer": "rmsprop", "max_grad_norm": None}
    agent = make_agent(spec=NetworkSpec("mlp", (1,), 2, latent=1), config=config)
    expected, square = joined(agent.worker.network.get_weights()).astype(float), 1.0
    for gradient in np.random.default_rng(0).normal(0, 1e-3, (1200, len(expected))):
        agent.algorithm.learner.optimizer.apply(gradient.astype("f4"), 0.01)
        square = 0.99 * square + 0.01 * gradient**2
        expected -= 0.01 * gradient / np.sqrt(square + 1e-5)
    np.testing.assert_allclose(joined(agent.worker.network.get_weights()), expected, atol=1e-4)


def test_a2c_has_the_plain_loss():
    terms = terms_of(A2C, 1.0, advantages=3.0, returns=2.0, values=0.0, neglogps=9.0)
    assert terms["loss"] == pytest.approx(3 * np.log(2) - 0.01 * np.log(2) + 0.5 * 1**2)


@pytest.mark.learning
def test_a2c_learns(tmp_path):
    settings = A2C | {"lr": 0.05}
    quickly(env=ColourGame(side=1), total_timesteps=80 * 300, log_dir=tmp_path, **settings)
    log = rows(tmp_path / "progress.csv")
    assert float(log[-1]["eprewmean"]) > 0.9
    rates = [float(row["misc/lr"]) for row in log]
    assert rates == pytest.approx(0.05 * np.arange(300, 0, -1) / 300)
    assert {row["misc/cliprange"] for row in log} == {"0.2"}
    assert float(log[0]["loss/policy_loss"]) > 0.3  # standardized advantages would make it 0
    assert latest(tmp_path).optimizer.keys() == {"step", "mean_square"}


def test_ent_coef_follows_a_function_or_a_linear_schedule(tmp_path):
    def weights(**options):
        return joined(quickly(env=ColourGame(side=1), total_timesteps=512, **options).get_weights())

    linear = weights(ent_coef=0.5, ent_coef_schedule="linear", log_dir=tmp_path)
    logged = [float(row["misc/ent_coef"]) for row in rows(tmp_path / "progress.csv")]
    assert logged == [0.5, 0.375, 0.25, 0.125]
    np.testing.assert_array_equal(weights(ent_coef=lambda left: 0.5 * left), linear)
    assert not np.array_equal(weights(ent_coef=0.5), linear)


@pytest.mark.parametrize(("target", "steps"), [(1e-12, 1), (1e3, 16)])
def test_target_kl_ends_the_epochs(tmp_path, target, steps):
    quickly(env=ColourGame(side=1), total_timesteps=256, target_kl=target, log_dir=tmp_path)
    assert [int(r["misc/optimizer_steps"]) for r in rows(tmp_path / "progress.csv")] == [steps] * 2
    assert latest(tmp_path).optimizer["step"] == 2 * steps
