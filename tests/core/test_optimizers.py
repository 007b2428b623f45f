"""Muon, weight decay and users' optimizers, against NumPy statements of their formulas."""

import numpy as np
import pytest
from lion import Lion
from support import CARTPOLE, ROOT, assert_same_run, cut_back, latest, rows, train
from toys import SMALL, ColourGame, make_agent

from train_procgen import Optimizer, learn, load_model
from train_procgen.core.optimizers import orthogonalized
from train_procgen.networks.spec import NetworkSpec

# Its kernels are a tall matrix, a wide one and a square one.
TINY = NetworkSpec("mlp", (3,), 2, latent=5, lstm=2)


def stepped(spec, steps, lr, path="direct", **config):
    """The first weights, the random gradients that were applied, and the weights after them."""
    agent = make_agent(path, spec=spec, config={"max_grad_norm": None} | config)
    first, rng = agent.worker.network.get_weights(), np.random.default_rng(0)
    first = {name: np.float32(rng.normal(size=weight.shape)) for name, weight in first.items()}
    agent.worker.network.set_weights(first)
    gradients = [{n: rng.normal(size=w.shape) for n, w in first.items()} for _ in range(steps)]
    for gradient in gradients:
        flat = np.concatenate([part.ravel() for part in gradient.values()], dtype="f4")
        norm = float(agent.algorithm.learner.optimizer.apply(flat, lr))
        assert norm == pytest.approx(np.linalg.norm(flat), rel=1e-5)
    return first, gradients, agent.worker.network.get_weights()


@pytest.mark.parametrize(
    ("spec", "path"),
    [
        (TINY, "direct"),
        (NetworkSpec(obs_shape=(4, 4, 3), depths=(2,), latent=3), "direct"),
        pytest.param(TINY, "xla", marks=pytest.mark.xla),
    ],
)
def test_muon_with_weight_decay(spec, path):
    first, gradients, found = stepped(spec, 3, 0.01, path, optimizer="muon", weight_decay=0.5)
    for name, weight in first.items():
        weight, m, v = weight.astype(float), 0, 0
        for t, gradient in enumerate((each[name] for each in gradients), 1):
            m, v = 0.9 * m + 0.1 * gradient, 0.999 * v + 0.001 * gradient**2
            change = np.sqrt(1 - 0.999**t) / (1 - 0.9**t) * m / (np.sqrt(v) + 1e-5)
            if weight.ndim > 1 and name not in ("pi/w", "vf/w"):
                x = (0.9 * m + 0.1 * gradient).reshape(-1, weight.shape[-1])
                x /= np.linalg.norm(x)
                for _ in range(5):
                    s = x.T @ x
                    x = 3.4445 * x + x @ (-4.7750 * s + 2.0315 * s @ s)
                change = 0.2 * np.sqrt(max(x.shape)) * x.reshape(weight.shape)
            weight -= 0.01 * (change + 0.5 * weight * (weight.ndim > 1))
        np.testing.assert_allclose(found[name], weight, atol=2e-6, err_msg=name)


@pytest.mark.parametrize("path", ["direct", pytest.param("xla", marks=pytest.mark.xla)])
def test_muon_lets_a_layer_come_to_rest_when_its_gradient_ends(path):
    """Dead ReLUs give no gradient, so the momentum shrinks until float32 cannot square it."""
    agent = make_agent(path, spec=TINY, config={"optimizer": "muon"})
    network, optimizer = agent.worker.network, agent.algorithm.learner.optimizer
    size = sum(weight.size for weight in network.get_weights().values())
    optimizer.apply(np.random.default_rng(0).normal(size=size).astype("f4"), 0.01)
    weights = []
    for _ in range(2):
        for _ in range(300):
            optimizer.apply(np.zeros(size, "f4"), 0.01)
        weights.append(network.get_weights())
    for name, at_rest in weights[0].items():
        np.testing.assert_allclose(weights[1][name], at_rest, rtol=0, atol=1e-6, err_msg=name)


def test_muons_direction_is_bounded_at_any_scale():
    rng = np.random.default_rng(0)
    of_rank_one = np.float32(np.outer(rng.normal(size=288), rng.normal(size=32)))
    for scale in np.logspace(-30, 10, 161, dtype="f4"):
        assert np.linalg.norm(orthogonalized(of_rank_one * scale), 2) < 1.21, scale


def test_weight_decay_is_decoupled_from_adams_step():
    first, _, plain = stepped(TINY, 1, 0.1)
    decayed = stepped(TINY, 1, 0.1, weight_decay=2)[2]
    for name, weight in first.items():
        expected = plain[name] - 0.2 * weight * (weight.ndim > 1)
        np.testing.assert_allclose(decayed[name], expected, atol=1e-6, err_msg=name)


def test_lion():
    first, gradients, found = stepped(TINY, 4, 0.01, optimizer=Lion, lion_beta2=0.5)
    for name, weight in first.items():
        momentum = 0
        for gradient in (each[name] for each in gradients):
            weight = weight - 0.01 * np.sign(0.9 * momentum + 0.1 * gradient)
            momentum = 0.5 * momentum + 0.5 * gradient
        np.testing.assert_allclose(found[name], weight, atol=1e-6, err_msg=name)


@pytest.mark.parametrize("name", ["muon", "torch_adam", "lion:Lion --lion_beta1 0.5"])
def test_an_optimizers_state_is_saved_and_its_gradient_norm_logged(tmp_path, name):
    flags = ("--optimizer", *name.split(), "--weight_decay", 0.1, "--save_interval", 2, "--resume")
    options = {"base": CARTPOLE, "cwd": ROOT / "examples"}
    train(tmp_path / "whole", 3, *flags, **options)
    train(cut_back(tmp_path / "whole", 2, tmp_path / "cut"), 3, *flags, **options)
    assert_same_run(tmp_path / "cut", tmp_path / "whole")
    slots = {"momentum"} if "lion" in name else {"m", "v"}
    assert latest(tmp_path / "cut").optimizer.keys() == {"step", *slots}
    assert all(float(row["misc/grad_norm"]) > 0 for row in rows(tmp_path / "cut" / "progress.csv"))


def test_a_loaded_model_trains_on_only_with_its_optimizer(tmp_path):
    options = {"network": "mlp", "nsteps": 4, "total_timesteps": 64, "optimizer": Lion}
    learn(env=ColourGame(side=1), log_dir=tmp_path, lion_beta1=0.5, **options)
    zeros = np.zeros(2)
    batch = (0.1, 0.2, np.zeros((2, 1, 1, 3)), zeros + 1, None, zeros, zeros, zeros)
    with pytest.raises(ValueError, match="an optimizer that was not passed"):
        load_model(tmp_path).train(*batch)
    model = load_model(tmp_path, optimizer=Lion)
    model.train(*batch)
    change = model.get_weights()["vf/b"] - latest(tmp_path).weights["vf/b"]
    assert abs(change) == pytest.approx(0.1)


def optimizer(step, slots=None):
    return type("Mine", (Optimizer,), {"step": step, "slots": {"m": 0} if slots is None else slots})


@pytest.mark.parametrize(
    ("kind", "words"),
    [
        (optimizer(lambda self, name, g, *_: g), "Mine.step must return the change and a dict"),
        (optimizer(lambda self, name, g, *_: (g, {})), r"the slots \['m'\]"),
        (optimizer(lambda self, name, g, *_: (g, {"m": 0.0})), r"returned m with shape \(\)"),
        (optimizer(None, ("m",)), "Mine.slots must be a dict"),
        (dict, "not a subclass of train_procgen.Optimizer"),
    ],
)
def test_an_optimizer_that_cannot_work_is_refused_by_name(kind, words):
    with pytest.raises(ValueError, match=words):
        stepped(SMALL, 1, 0.1, optimizer=kind)
