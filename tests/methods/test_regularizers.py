"""The built-in regularizers against their definitions, and users' own."""

from functools import partial

import numpy as np
import pytest
from reference import ONE_RANK, as_batch, relative_error, seeded_weights
from scipy import special, stats
from support import assert_same_arrays, rows
from toys import SMALL, ColourGame, gradient_of, joined, make_agent, needs_kernel

from train_procgen import learn, load_model
from train_procgen.methods.regularizers import random_crop
from train_procgen.networks.spec import NetworkSpec
from train_procgen.runtime.backend import tf

quickly = partial(learn, network="mlp", nsteps=8, seed=0, log_interval=1)


def small_agent(path="direct", size=16, **config):
    return make_agent(
        path, spec=SMALL, weights=seeded_weights(SMALL), config=config, microbatch_size=size
    )


def test_a_crop_is_a_window_on_the_frame_with_its_edge_repeated():
    frames, seeds = ONE_RANK["obs"][:3], np.array([[0, 24], [12, 12], [28, 7]], np.int32)
    padded = np.pad(frames, [(0, 0), (12, 12), (12, 12), (0, 0)], "edge")
    expected = [
        frame[y : y + 64, x : x + 64] for frame, (y, x) in zip(padded, seeds % 25, strict=True)
    ]
    np.testing.assert_array_equal(random_crop(tf.constant(frames), tf.constant(seeds)), expected)


def test_l2_adds_the_weighted_kernels_to_the_gradient():
    plain, _ = gradient_of(small_agent(), as_batch())
    agent = small_agent(size=5, regularizer="l2", regularizer_coef=0.5)
    with_l2, terms = gradient_of(agent, as_batch())
    kernels = np.concatenate([w.ravel() * (w.ndim > 1) for w in seeded_weights(SMALL).values()])
    np.testing.assert_allclose(joined(with_l2) - joined(plain), 0.5 * kernels, atol=1e-5)
    assert terms[-1] == pytest.approx(np.square(kernels).sum() / 2, rel=1e-5)


@pytest.mark.xla
def test_drac_is_the_papers_two_terms_on_every_path():
    agent = small_agent(size=5, regularizer="drac")
    gradient, terms = gradient_of(agent, as_batch())
    seeds = small_agent(regularizer="drac").algorithm.learner.draw_noise(as_batch())["seeds"]
    cropped = random_crop(tf.constant(ONE_RANK["obs"]), seeds).numpy()
    (p, v, _), (q, w, _) = (
        agent.worker.policy.forward({"obs": obs}) for obs in (ONE_RANK["obs"], cropped)
    )
    kl = stats.entropy(special.softmax(p, 1), special.softmax(q, 1), axis=1)
    assert terms[-1] == pytest.approx(np.mean(kl + (v - w) ** 2), rel=1e-3)

    # If the uncropped value were not a fixed target, the two passes would cancel in this bias.
    [added] = gradient["vf/b"] - gradient_of(small_agent(), as_batch())[0]["vf/b"]
    assert abs(np.mean(w - v)) > 1e-4
    assert added == pytest.approx(0.1 * 2 * np.mean(w - v), rel=1e-2)
    on_xla, _ = gradient_of(small_agent("xla", None, regularizer="drac"), as_batch())
    assert relative_error(joined(on_xla), joined(gradient)) < 1e-4


def test_a_regularizer_of_weight_zero_changes_nothing():
    plain, weightless = (
        quickly(env=ColourGame(side=1), total_timesteps=384, **options).get_weights()
        for options in ({}, {"regularizer": "l2", "regularizer_coef": 0})
    )
    assert_same_arrays(plain, weightless)


def test_the_mlp_scales_float_frames_as_it_scales_uint8_ones():
    def difference(batch):
        return tf.abs(batch.forward(tf.cast(batch.frames, tf.float32)).values - batch.values)

    config, spec = {"regularizer": difference}, NetworkSpec("mlp", latent=4)
    assert gradient_of(make_agent(spec=spec, config=config), as_batch())[1][-1] < 1e-6


def toward_action_zero(batch):
    logits, _values, _latent = batch.forward(batch.frames)
    return -tf.nn.log_softmax(logits)[:, 0]


def test_ones_own_term_steers_is_logged_and_is_never_imported(tmp_path):
    options = {"regularizer": [toward_action_zero, "l2"], "regularizer_coef": [20, 0], "lr": 0.01}
    model = quickly(env=ColourGame(side=1), total_timesteps=512, log_dir=tmp_path, **options)
    frames = ColourGame(100, side=1).observe()[1]["rgb"]
    assert (model.step(frames)[0] == 0).mean() > 0.9
    terms = [float(row["loss/toward_action_zero"]) for row in rows(tmp_path / "progress.csv")]
    assert terms[-1] < 0.1 < terms[0]

    zeros = np.zeros(100)
    batch = (0, 0.2, frames, zeros, None, zeros, zeros, zeros)
    with pytest.raises(ValueError, match="regularizer test_regularizers:toward_action_zero again"):
        load_model(tmp_path).train(*batch)
    assert len(load_model(tmp_path, regularizer=toward_action_zero).train(*batch)) == 5
    with pytest.raises(ValueError, match="not builtins:sum"):
        load_model(tmp_path, regularizer=sum)
    with pytest.raises(ValueError, match="one for each sample, not shape"):
        quickly(env=ColourGame(side=1), total_timesteps=128, regularizer=lambda b: b.logits)


@needs_kernel
@pytest.mark.long
def test_a_weight_with_three_gradients_gets_the_same_sum_from_every_trace():
    spec, config = NetworkSpec(depths=(16,), latent=8), {"regularizer": ("l2", "drac")}
    agents = (make_agent("native", spec=spec, config=config) for _ in range(6))
    assert len({agent.learners["policy"].gradient(as_batch()).tobytes() for agent in agents}) == 1
