"""The network's parts and the loss, against definitions and known answers."""

import numpy as np
import pytest
from reference import ONE_RANK, relative_error, seeded_weights
from scipy import stats
from toys import make_agent, outputs_of

from train_procgen.networks.distributions import Gaussian, invert_cdf
from train_procgen.networks.dropout import NO_DROPOUT, draw_keys, drop
from train_procgen.networks.spec import NetworkSpec
from train_procgen.runtime.backend import tf


def test_initial_weights():
    weights = make_agent().worker.network.get_weights()
    for name, gain in (("pi/w", 0.01), ("vf/w", 1)):
        head = weights.pop(name) / gain
        np.testing.assert_allclose(head.T @ head, np.eye(head.shape[1]), atol=1e-5)
    for name, weight in weights.items():
        if weight.ndim == 1:
            assert not weight.any(), name
        else:
            limit = np.sqrt(6 / (np.prod(weight.shape[:-2]) * sum(weight.shape[-2:])))
            assert 0.95 * limit < np.abs(weight).max() <= limit * (1 + 1e-6), name


def test_actions_follow_their_probabilities():
    probabilities = np.tile([0.0, 0.1, 0.6, 0.0, 0.3], (1000, 1))
    actions = invert_cdf(probabilities, (np.arange(1000) + 0.5) / 1000)
    assert np.bincount(actions).tolist() == [0, 100, 600, 0, 300]


def test_gaussian_actions_agree_with_scipy():
    means, stds = np.array([0.5, -2]), np.array([0.3, 2])
    logits = np.tile(np.concatenate([means, np.log(stds)]), (20_000, 1)).astype("f4")
    noise = Gaussian.draw_noise(logits, np.random.default_rng(0))
    actions, neglogps = Gaussian.sample(logits, noise)
    np.testing.assert_allclose([actions.mean(0), actions.std(0)], [means, stds], atol=0.05)
    exact, policy = stats.norm(means, stds), Gaussian(tf.constant(logits))
    logps = policy.log_prob(actions)
    np.testing.assert_allclose([logps, -neglogps], [exact.logpdf(actions).sum(1)] * 2, atol=1e-4)
    np.testing.assert_allclose(policy.entropy(), exact.entropy().sum(), atol=1e-5)
    sampled = np.mean(-neglogps - stats.norm.logpdf(actions).sum(1))
    assert float(policy.kl(0 * logits)[0]) == pytest.approx(sampled, abs=0.15)


def test_impoola_is_impala_with_its_dense_layer_spread_over_space():
    spec = NetworkSpec("impoola", depths=(16, 32, 32), latent=6)
    weights, obs = seeded_weights(spec), ONE_RANK["obs"][:4]
    assert weights["layer_15/kernel"].shape == (32, 6)
    spread = weights | {"layer_15/kernel": np.tile(weights["layer_15/kernel"], (64, 1)) / 64}
    impala = make_agent(spec=NetworkSpec(depths=spec.depths, latent=6), weights=spread)
    for path in ("direct", "native"):
        found = outputs_of(make_agent(path, spec=spec, weights=weights), obs)
        np.testing.assert_allclose(found, outputs_of(impala, obs), atol=2e-5)


@pytest.mark.parametrize("path", ["direct", "native", "xla"])
def test_space_to_depth_is_the_same_network_on_folded_frames(path):
    spec = NetworkSpec("impoola", latent=6, space_to_depth=2)
    weights, obs = seeded_weights(spec), ONE_RANK["obs"][:4]
    plain = make_agent(spec=NetworkSpec("impoola", (32, 32, 12), latent=6), weights=weights)
    expected = outputs_of(plain, tf.nn.space_to_depth(obs, 2).numpy())
    found = outputs_of(make_agent(path, spec=spec, weights=weights), obs)
    np.testing.assert_allclose(found, expected, atol=2e-5)


def test_masks_drop_the_rate_independently_and_keep_the_mean():
    keys = draw_keys(np.random.default_rng(0), 2000, 0.3)
    ones = tf.ones([2000, 4, 4, 8])

    def masks(place, keys):
        dropped = tf.function(
            lambda x, keys: drop(x, keys, place),
            input_signature=[tf.TensorSpec([None, 4, 4, 8]), tf.TensorSpec([None, 3], tf.int32)],
        )
        return dropped(ones, keys).numpy().reshape(2000, -1)

    both = np.hstack([masks(1, keys), masks(3, keys)])
    np.testing.assert_allclose(np.unique(both), [0, 1 / 0.7], rtol=1e-6)
    assert np.abs((both == 0).mean(axis=0) - 0.3).max() < 5 * np.sqrt(0.3 * 0.7 / 2000)
    assert np.abs(np.corrcoef(both.T) - np.eye(256)).max() < 5.5 / np.sqrt(2000)
    assert (masks(1, np.tile(NO_DROPOUT, (2000, 1))) == 1).all()


@pytest.mark.xla
def test_a_key_gives_the_same_mask_on_every_path():
    frames, keys = ONE_RANK["obs"][:4], draw_keys(np.random.default_rng(0), 4, 0.3)
    direct, *others = (make_agent(p, weights=seeded_weights()) for p in ("direct", "native", "xla"))
    expected = outputs_of(direct, frames, keys)
    assert relative_error(outputs_of(direct, frames), expected) > 0.01
    for agent in others:
        np.testing.assert_allclose(outputs_of(agent, frames, keys), expected, rtol=0, atol=2e-5)
