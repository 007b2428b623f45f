"""`ImpalaStage` in a user's trunk, against the built-in IMPALA, and examples/layer_norm.py."""

import gc
import json
import weakref
from dataclasses import replace
from functools import partial

import keras
import layer_norm
import numpy as np
import pytest
from keras import layers
from reference import TOLERANCES, as_batch, relative_error, seeded_weights
from support import ROOT, assert_same_run, call, cut_back, latest, needs_procgen, train
from toys import gradient_of, joined, make_agent, model_around, needs_kernel, outputs_of

from train_procgen import ImpalaStage, load_model
from train_procgen.errors import UsageError
from train_procgen.networks import native
from train_procgen.networks.convolutions import stages
from train_procgen.networks.kernel.trunk import NativeTrunk
from train_procgen.networks.spec import CUSTOM, NetworkSpec
from train_procgen.runtime.backend import tf
from train_procgen.settings.resolve import resolve

pytestmark = needs_kernel
SPEC = NetworkSpec(obs_shape=(16, 16, 3), depths=(16, 32), latent=8)
FRAMES = np.random.default_rng(0).integers(256, size=(32, *SPEC.obs_shape), dtype="u1")
BATCH = as_batch() | {"obs": FRAMES}


def plain(depths, first=()):
    last = [layers.ReLU(), layers.Flatten(), layers.Dense(SPEC.latent, "relu")]
    return keras.Sequential([layers.Rescaling(1 / 255), *first, *map(ImpalaStage, depths), *last])


def agent_with(trunk, path="native", spec=SPEC, **config):
    return make_agent(path, spec=replace(spec, trunk=CUSTOM), config=config | {"network": trunk})


def twins(path, spec=SPEC, **config):
    """The built-in IMPALA and the trunk `plain`, with the same weights."""
    weights, ours = seeded_weights(spec), agent_with(plain, path, spec, **config)
    network = ours.worker.network
    network.set_weights(dict(zip(network.variables, weights.values(), strict=True)))
    return make_agent(path, spec=spec, weights=weights, config=config), ours


@pytest.fixture
def kernel_calls(monkeypatch):
    """The name of each pass through the C kernel, and whether its input was features."""
    calls = []

    def spy(name):
        method = getattr(NativeTrunk, name)

        def counted(trunk, *arguments, **options):
            calls.append((name, trunk.takes_features))
            return method(trunk, *arguments, **options)

        monkeypatch.setattr(NativeTrunk, name, counted)

    spy("forward"), spy("backward")
    return calls


@pytest.mark.parametrize("path", ["native", "direct", "xla"])
def test_stages_and_a_dense_layer_are_the_built_in_impala(path, kernel_calls):
    built_in, ours = twins(path)
    expected, expected_outputs = gradient_of(built_in, BATCH)[0], outputs_of(built_in, FRAMES)
    kernel_calls.clear()
    found, tolerances = gradient_of(ours, BATCH)[0], TOLERANCES["float32"]
    microbatch = [("forward", False), ("forward", True), ("backward", True), ("backward", False)]
    assert kernel_calls == (2 * microbatch if path == "native" else [])
    assert ours.worker.policy.compute == built_in.worker.policy.compute
    for name, theirs in zip(found, expected.values(), strict=True):
        assert relative_error(found[name], theirs) < tolerances["gradient"], name
    np.testing.assert_allclose(
        outputs_of(ours, FRAMES), expected_outputs, rtol=0, atol=tolerances["outputs"]
    )


def test_in_bfloat16_and_on_odd_sides():
    spec = replace(SPEC, obs_shape=(13, 10, 3), depths=(3, 5))
    frames = FRAMES[:4, :13, :10]
    exact, ours = (outputs_of(agent, frames) for agent in twins("direct", spec))
    np.testing.assert_allclose(ours, exact, rtol=0, atol=TOLERANCES["float32"]["outputs"])
    rounded = outputs_of(twins("bfloat16", spec)[1], frames)
    assert 1e-4 < np.abs(rounded - exact).max() < TOLERANCES["bfloat16"]["outputs"]


def penalty_on_gradients(batch):
    frames = tf.cast(batch.frames, tf.float32)
    with tf.GradientTape() as tape:
        tape.watch(frames)
        values = batch.forward(frames).values
    of_frames, of_weights = tape.gradient(values, [frames, batch.weights["trunk_12/kernel"]])
    return 1e4 * tf.reduce_sum(tf.square(of_frames), [1, 2, 3]) + tf.nn.l2_loss(of_weights)


def with_a_stem(depths):
    """The first stage needs its input's gradient, and has too few channels for the kernel's."""
    return plain(depths, [layers.Conv2D(5, 1)])


@pytest.mark.parametrize(
    ("trunk", "config"),
    [
        (with_a_stem, {}),
        pytest.param(plain, {"regularizer": penalty_on_gradients}, marks=pytest.mark.long),
    ],
    ids=["stem", "second derivatives"],
)
def test_the_kernel_gives_the_gradient_that_tensorflow_gives(trunk, config):
    found, expected = (
        gradient_of(agent_with(trunk, path, **config), BATCH)[0] for path in ("native", "direct")
    )
    for name in expected:
        assert relative_error(found[name], expected[name]) < 1e-4, name


def test_the_thread_count_changes_nothing():
    spec, config = replace(SPEC, trunk=CUSTOM), {"network": layer_norm.trunk}
    one, two = (make_agent("native", spec=spec, config=config, threads=n) for n in (1, 2))
    np.testing.assert_array_equal(outputs_of(one, FRAMES), outputs_of(two, FRAMES))
    np.testing.assert_array_equal(*(joined(gradient_of(agent, BATCH)[0]) for agent in (one, two)))


def test_a_trunk_of_ones_own_and_an_export_fold_frames_as_the_built_in_one_does(tmp_path):
    spec = replace(SPEC, depths=(16,), space_to_depth=2)
    built_in, own = twins("native", spec, depths=[16])
    expected = outputs_of(built_in, FRAMES)
    np.testing.assert_allclose(outputs_of(own, FRAMES), expected, rtol=0, atol=2e-5)
    model_around(built_in).export(tmp_path)
    exported = tf.saved_model.load(str(tmp_path))(FRAMES)["values"]
    np.testing.assert_allclose(exported, expected[:, -1], rtol=0, atol=2e-5)


def test_forward_and_export_need_no_kernel(tmp_path, kernel_calls):
    agent = agent_with(layer_norm.trunk)
    model, expected = model_around(agent, network=layer_norm.trunk), outputs_of(agent, FRAMES)
    kernel_calls.clear()
    frames = tf.constant(FRAMES, tf.float32)
    with tf.GradientTape() as tape:
        tape.watch(frames)
        values = model.forward(frames).values
    assert np.any(tape.gradient(values, frames))
    model.export(tmp_path)
    for found in (values, tf.saved_model.load(str(tmp_path))(FRAMES)["values"]):
        np.testing.assert_allclose(found, expected[:, -1], rtol=0, atol=2e-5)
    assert not kernel_calls


def test_an_agent_that_is_dropped_takes_its_trunk_and_activations_along(monkeypatch):
    made = []

    def remembered(*arguments, **options):
        made.append(weakref.ref(trunk := NativeTrunk(*arguments, **options)))
        return trunk

    monkeypatch.setattr(native, "NativeTrunk", remembered)
    agent = agent_with(plain)
    gradient_of(agent, BATCH), outputs_of(agent, FRAMES), gradient_of(agent, BATCH)
    assert len(made) == 4  # two stages in each of two graphs
    made += map(weakref.ref, agent.worker.network.trunk.module.layer.layers)
    del agent
    gc.collect()
    assert not any(each() for each in made)


@pytest.mark.parametrize(
    ("trunk", "words"),
    [
        (lambda: keras.Sequential([layers.Flatten()]), "your trunk has none"),
        (partial(plain, (16, 24)), r"ImpalaStage\(24\) on inputs of \(8, 8, 16\).* of 16"),
        (partial(plain, (16, 16, 16)), r"inputs of \(4, 4, 16\).* multiples of 8"),
        (partial(plain, (), [ImpalaStage(16, dtype="float64")]), "computes in float64"),
    ],
)
def test_a_trunk_that_the_kernel_cannot_run_is_all_on_tensorflow(trunk, words, kernel_calls):
    agent = agent_with(trunk)
    outputs_of(agent, FRAMES[:2])
    compute = agent.worker.policy.compute
    assert (compute.kernel, compute.instructions, kernel_calls) == ("tensorflow", None, [])
    with pytest.raises(UsageError, match=f"--kernel native is not allowed: .*{words}"):
        agent_with(trunk, kernel="native")


def test_a_function_gets_the_depths_only_if_it_needs_them():
    def own_default(depths=(3,)):
        return plain(depths)

    def by_keyword(*, depths):
        first, second = depths  # it cannot be built with the default depths
        return plain((first, second))

    for trunk, depths in ((own_default, [3]), (by_keyword, [16, 32])):
        assert [stage.depth for stage in agent_with(trunk).worker.network.stages] == depths
    for trunk in (own_default, lambda: None, lambda x: x, lambda **options: None):
        with pytest.raises(UsageError, match=r"--width 2 would have no effect.*named `depths`"):
            resolve([{"network": trunk, "width": 2}], 1)
    with pytest.raises(UsageError, match="make it use its argument"):
        agent_with(lambda depths: plain((3,)))
    for trunk in (lambda x: x, lambda x, depths: x):
        with pytest.raises(UsageError, match="build_impala_cnn"):
            agent_with(trunk)
    with pytest.raises(UsageError, match="--dropout is for impala"):
        resolve([{"network": plain, "dropout": 0.1}], 1)


def test_it_is_an_ordinary_keras_layer():
    frames = keras.Input((None, None, 3))
    stage = ImpalaStage.from_config(ImpalaStage(4, trainable=False).get_config())
    model = keras.Model(frames, stage(frames))
    assert model(np.float32(FRAMES[:2, :15])).shape == (2, 8, 8, 4)
    assert [weight.name for weight in stage.weights] == ["kernel", "bias"] * 5
    assert not stage.trainable_weights
    for depth in (0, 1.5, (16, 32)):
        with pytest.raises(UsageError, match="number of channels"):
            ImpalaStage(depth)


def test_the_example_normalizes_the_output_of_each_stage():
    network = (agent := agent_with(layer_norm.trunk)).worker.network
    weights = [tf.constant(weight, tf.float64) for weight in network.get_weights().values()]
    upstream = np.sin(np.arange(32 * 256)).reshape(32, 256)
    with tf.GradientTape() as tape:
        tape.watch(weights)
        x = tf.constant(FRAMES / 255)
        for first in (0, 10):
            x = stages(x, weights[first : first + 10])
            mean, variance = tf.nn.moments(x, (1, 2, 3), keepdims=True)
            x = (x - mean) / tf.sqrt(variance + 1e-5)
        expected = tf.nn.relu(tf.reshape(tf.nn.relu(x), [32, -1]) @ weights[20] + weights[21])
    gradients = tape.gradient(expected, weights[:22], tf.constant(upstream))

    assert agent.worker.policy.compute.kernel == "native"
    with tf.GradientTape() as tape:
        latent = network({"obs": FRAMES}).latent
    found = tape.gradient(latent, network.trunk.variables, tf.constant(upstream, tf.float32))
    assert relative_error(latent, expected.numpy()) < 2e-5
    for (name, ours), theirs in zip(found.items(), gradients, strict=True):
        assert relative_error(ours, theirs.numpy()) < 1e-4, name


def test_the_examples_own_gradient_can_be_differentiated_again():
    def second_derivative(function, x):
        with tf.GradientTape() as outer:
            outer.watch(x)
            with tf.GradientTape() as inner:
                inner.watch(x)
                y = tf.sin(function(x))
            size = tf.nn.l2_loss(inner.gradient(y, x))
        return outer.gradient(size, x)

    x = tf.constant(FRAMES[:2] / 255, tf.float32)
    by_keras = layers.LayerNormalization((1, 2, 3), epsilon=1e-5, center=False, scale=False)
    expected = second_derivative(by_keras, x)
    eager = partial(second_derivative, layer_norm.normalize)
    for function in (eager, tf.function(lambda x: eager(x), autograph=False)):
        assert relative_error(function(x), expected) < 1e-4


@needs_procgen
@pytest.mark.long
def test_a_wide_run_of_the_example_resumes_exactly_and_loads_by_its_path(tmp_path):
    whole, network = tmp_path / "whole", ("--network", "layer_norm:trunk")
    options = {"cwd": ROOT / "examples"}
    wide = ("--depths", 8, 8, 8, "--width", 2, "--save_interval", 1)
    result = train(whole, 2, *network, *wide, **options)
    assert "kernel        native" in result.stdout and result.stderr == ""
    [launch] = json.loads((whole / "config.json").read_text())["launches"]
    assert launch["kernel"] == "native"
    assert latest(whole).weights["trunk_0/kernel"].shape == (3, 3, 3, 16)

    cut = cut_back(whole, 1, tmp_path / "cut")
    assert call("train", "--resume", "--log_dir", cut, *network, **options).stderr == ""
    assert_same_run(cut, whole)

    scores = tmp_path / "scores.json"
    short = ("--episodes", 2, "--max_steps", 3, "--json", scores)
    call("evaluate", whole, *network, *short, **options)
    assert json.loads(scores.read_text())["method"]["kernel"] == "native"
    call("render", whole, *network, "--max_steps", 2, "--output", tmp_path / "a.gif", **options)
    loaded = load_model(whole, network=layer_norm.trunk).get_weights()
    np.testing.assert_array_equal(*(w["trunk_20/kernel"] for w in (loaded, latest(whole).weights)))
    tiny = ("--env_name", "starpilot", "--num_envs", 2, "--nsteps", 4, "--timesteps_per_proc", 8)
    call("train", *tiny, "--load_path", whole, *network, "--log_dir", tmp_path / "next", **options)
    assert latest(tmp_path / "next").network.depths == (16, 16, 16)


@needs_procgen
def test_a_run_says_why_its_stages_are_on_the_slower_path(tmp_path):
    shown = train(tmp_path, 1, "--network", "layer_norm:trunk", cwd=ROOT / "examples").stdout
    assert "kernel        tensorflow\n" in shown and "cannot run ImpalaStage(2)" in shown
    [launch] = json.loads((tmp_path / "config.json").read_text())["launches"]
    assert (launch["kernel"], launch["instructions"]) == ("tensorflow", None)
