"""What IDAAC's reference file leaves out: its pairs, minibatches, hidden layer and resume."""

import numpy as np
import pytest
import tomli
from support import ROOT, assert_same_run, call, cut_back, latest, needs_procgen, rows, train
from toys import SMALL, make_agent

from train_procgen.core.learner import Learner
from train_procgen.methods.idaac import IDAAC
from train_procgen.settings.games import GAMES
from train_procgen.settings.resolve import resolve


def pair_drawer(**settings):
    return make_agent(spec=SMALL, config={"algorithm": "idaac", **settings}).algorithm


def test_partners_are_uniform_over_the_frames_of_the_same_level_and_game():
    idaac, top = pair_drawer(num_envs=4, env_name="maze,miner"), 2**31 - 1
    seeds = np.int32([[5, 5, top], [5, 5, 5], [top, 5, 0], [5, top, 4]])
    rollout = {"level_seeds": seeds, "dones": np.zeros(seeds.shape, bool)}
    partners = np.array([idaac.draw_pairs(rollout)["partners"].ravel() for _ in range(2000)])
    shares = (partners[:, :, None] == np.arange(12)).mean(0)
    seeds, games = seeds.ravel(), np.repeat([0, 1, 0, 1], 3)
    is_same = (seeds[:, None] == seeds) & (games[:, None] == games)
    np.testing.assert_array_equal(shares > 0, is_same)
    np.testing.assert_allclose(shares, is_same / is_same.sum(1, keepdims=True), atol=0.05)


def test_the_order_counts_each_episodes_steps_across_rollouts():
    idaac = pair_drawer(num_envs=2)
    first = [[0, 0, 0, 0], [0, 1, 0, 1]], [[0, 1, 2, 3], [0, 1, 0, 1]]
    second = [[0, 1, 0, 1], [0, 0, 0, 1]], [[4, 5, 0, 1], [0, 1, 2, 3]]
    for dones, ages in [first, second] * 20:
        pairs = idaac.draw_pairs({"level_seeds": np.zeros((2, 4)), "dones": np.bool_(dones)})
        np.testing.assert_array_equal(pairs["orders"], np.ravel(ages)[pairs["partners"]] < ages)


def test_the_discriminator_and_then_the_policy_step_on_each_minibatch(monkeypatch):
    idaac, seen = pair_drawer(num_envs=2, nsteps=4, nminibatches=2, noptepochs=2), []

    def step(learner, minibatch, lr):
        seen.append((learner, minibatch))
        return {"order" if learner is idaac.order_learner else "policy": len(seen)}

    monkeypatch.setattr(Learner, "step", step)
    numbers = np.arange(8).reshape(2, 4)
    rollout = {"obs": numbers[..., None], "level_seeds": numbers % 2, "dones": numbers < 0}
    assert idaac.update_policy(rollout | {"cliprange": 0.2}) == {"order": 4, "policy": 5}
    learners, minibatches = zip(*seen, strict=True)
    assert learners == (idaac.order_learner, idaac.learner) * 4
    frames = np.array([minibatch["obs"] for minibatch in minibatches]).reshape(4, 2, 4)
    np.testing.assert_array_equal(frames[:, 0], frames[:, 1])
    epochs = frames[:, 0].reshape(2, 8).tolist()
    assert sorted(epochs[0]) == sorted(epochs[1]) == list(range(8)) and epochs[0] != epochs[1]
    for minibatch in minibatches:
        own, partner = minibatch["obs"][:, 0], minibatch["partner_obs"][:, 0]
        assert (own % 2 == partner % 2).all() and minibatch["cliprange"] == 0.2
        np.testing.assert_array_equal(minibatch["orders"], partner % 4 < own % 4)


def test_the_hidden_layer_is_orthogonal_and_rectified():
    idaac = pair_drawer(idaac_hidden_units=3)
    hidden, bias, last, _ = (v.numpy() for v in idaac.order_learner.variables.values())
    assert hidden.shape == (8, 3) and not bias.any()
    assert not idaac.order_learner.variables.keys() & idaac.learner.variables.keys()
    for kernel, gain in ((hidden, 2**0.5), (last, 1)):
        np.testing.assert_allclose(np.linalg.svd(kernel, compute_uv=False), gain, rtol=1e-4)
    features = np.random.default_rng(0).normal(size=(5, 8))
    expected = np.maximum(features @ hidden, 0) @ last
    np.testing.assert_allclose(idaac.discriminator(features), expected, atol=1e-5)


@needs_procgen
@pytest.mark.long
def test_it_resumes_exactly_within_episodes_and_between_value_updates(tmp_path):
    flags = ("--algorithm", "idaac", "--idaac_hidden_units", 4, "--idaac_order_coef", 0.1)
    flags += ("--daac_value_epochs", 1, "--daac_value_interval", 3, "--num_levels", 1)
    train(tmp_path / "whole", 8, *flags, "--network", "impoola", "--save_interval", 4)
    cut = cut_back(tmp_path / "whole", 4, tmp_path / "cut")
    assert latest(cut).other_optimizers["order"]["step"] == 8
    assert call("train", "--resume", "--log_dir", cut).stderr == ""
    assert_same_run(cut, tmp_path / "whole")
    assert all(0 < float(r["loss/discriminator_accuracy"]) < 1 for r in rows(cut / "progress.csv"))


def test_the_sweep_file_has_settings_that_train_accepts():
    sweep = tomli.loads((ROOT / "examples" / "sweeps" / "idaac.toml").read_text())
    shared = sweep["methods"]["IDAAC"]
    games = shared.pop("games")
    assert games.keys() < set(GAMES)
    for game, own in [("coinrun", {}), *games.items()]:
        config = resolve([sweep["settings"], shared, own, {"env_name": game}], 2).config
        assert all(getattr(IDAAC(config), name) == value for name, value in own.items())
    usual = resolve([{"algorithm": "idaac"}], 1).config.part_options
    assert shared == {"algorithm": "idaac", **usual}


def test_the_help_lists_the_options_that_it_shares_with_daac_once():
    text = call("train", "--help").stdout
    assert "With --algorithm daac or idaac:\n  --daac_value_epochs" in text
    assert "With --algorithm idaac:\n  --idaac_order_coef" in text
