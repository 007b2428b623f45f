"""The network's parts and the loss, against definitions and known answers."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from parts import make_agent
from reference import ONE_RANK, minibatch, relative_error, seeded_weights

from train_procgen.config.algorithm import PPOConfig
from train_procgen.errors import RunError
from train_procgen.library.model import model_around
from train_procgen.networks.actions import Categorical, sample
from train_procgen.networks.dropout import NO_DROPOUT, draw_keys, drop
from train_procgen.networks.layouts import ChannelsLast
from train_procgen.networks.spec import NetworkSpec
from train_procgen.networks.winograd import Winograd
from train_procgen.parallel.backend import tf
from train_procgen.ppo2.advantages import explained_variance, generalised_advantages
from train_procgen.ppo2.losses import Targets, ppo_loss


@settings(max_examples=12)
@given(st.sampled_from([8, 16, 32]), st.integers(1, 3), st.integers(1, 5), st.booleans())
def test_winograd_is_the_ordinary_convolution(side, batch, outputs, pooled):
    rng = np.random.default_rng(0)
    shapes = [(batch, side, side, 3), (3, 3, 3, outputs), (outputs,)]
    inputs = [tf.constant(rng.normal(size=shape), tf.float32) for shape in shapes]
    results = []
    for layout, enter in ((ChannelsLast(), tf.identity), (Winograd(), Winograd().enter)):
        with tf.GradientTape() as tape:
            tape.watch(inputs)
            layer = layout.convolve_and_pool if pooled else layout.convolve
            y = layout.leave(layer(enter(inputs[0]), *inputs[1:]))
            loss = tf.reduce_sum(y * tf.sin(tf.range(y.shape[1], dtype=tf.float32)))
        results.append([y, *tape.gradient(loss, inputs)])
    for direct, tiled in zip(*results, strict=True):
        np.testing.assert_allclose(tiled, direct, rtol=0, atol=1e-4 * max(1, np.abs(direct).max()))


def test_initial_weights():
    weights = make_agent().policy.get_weights()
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
    actions = sample(probabilities, (np.arange(1000) + 0.5) / 1000)
    assert np.bincount(actions).tolist() == [0, 100, 600, 0, 300]


def test_advantages_stop_at_an_episodes_end():
    rewards, values = np.array([[1.0], [2], [4]]), np.array([[1.0], [1], [1], [8]])
    ended = np.array([[False], [True], [False]])
    assert generalised_advantages(rewards, values, ended, 0.5, 0.5).ravel().tolist() == [0.75, 1, 7]
    assert explained_variance(np.array([0.0, 1]), np.array([0.0, 2])) == 0.75


@pytest.mark.parametrize(("clip_vf", "expected"), [(True, 0.8**2 / 2), (False, 0.0)])
def test_value_clipping_can_be_turned_off(clip_vf, expected):
    zero, one = tf.zeros(1), tf.ones(1)
    old = Targets(tf.zeros(1, tf.int32), zero, returns=one, values=zero, neglogps=zero)
    _, stats = ppo_loss(Categorical(), tf.zeros([1, 2]), one, old, 0.2, PPOConfig(clip_vf=clip_vf))
    assert float(stats[1, 0]) == pytest.approx(expected)


@pytest.mark.parametrize("path", ["direct", "xla"])
def test_a_non_finite_loss_never_reaches_the_weights(path):
    agent = make_agent(path, spec=NetworkSpec(depths=(4,), latent=4))
    before, batch = agent.policy.get_weights(), minibatch()
    batch[1] = np.where(np.arange(32) == 3, np.inf, batch[1])
    with pytest.raises(RunError, match="not finite"), np.errstate(all="ignore"):
        model_around(agent, {}).train(5e-4, 0.2, *batch)
    assert all((agent.policy.get_weights()[name] == before[name]).all() for name in before)
    state = agent.optimizer.export_state()
    assert state["step"] == 0 and not state["m"]["pi/w"].any()


def test_masks_drop_the_rate_independently_and_keep_the_mean():
    keys = draw_keys(np.random.default_rng(0), 2000, 0.3)
    ones = tf.ones([2000, 4, 4, 8])

    def masks(place, keys):
        dropped = tf.function(
            lambda x, keys: drop(x, keys, place, ChannelsLast()),
            input_signature=[tf.TensorSpec([None, 4, 4, 8]), tf.TensorSpec([None, 3], tf.int32)],
        )
        return dropped(ones, keys).numpy().reshape(2000, -1)

    both = np.hstack([masks(1, keys), masks(3, keys)])
    np.testing.assert_allclose(np.unique(both), [0, 1 / 0.7], rtol=1e-6)
    assert np.abs((both == 0).mean(axis=0) - 0.3).max() < 5 * np.sqrt(0.3 * 0.7 / 2000)
    assert np.abs(np.corrcoef(both.T) - np.eye(256)).max() < 5.5 / np.sqrt(2000)
    assert (masks(1, np.tile(NO_DROPOUT, (2000, 1))) == 1).all()


def test_a_key_gives_the_same_mask_on_every_path():
    frames, keys = ONE_RANK["obs"][:4], draw_keys(np.random.default_rng(0), 4, 0.3)
    direct, *others = (
        make_agent(p, weights=seeded_weights()) for p in ("direct", "winograd", "xla")
    )
    expected = direct.engine.forward(frames, keys)
    assert relative_error(direct.engine.forward(frames, None), expected) > 0.01
    for agent in others:
        np.testing.assert_allclose(agent.engine.forward(frames, keys), expected, rtol=0, atol=2e-5)
