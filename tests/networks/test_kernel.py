"""The C kernel against TensorFlow in float64, in every build that this CPU can run."""

import gc
import os
import shutil
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from reference import ONE_RANK, as_batch, relative_error, seeded_weights
from support import ROOT, python, run
from toys import gradient_of, joined, make_agent, needs_kernel

from train_procgen.errors import RunError, UsageError
from train_procgen.networks.convolutions import convolutions, stages
from train_procgen.networks.dropout import draw_keys
from train_procgen.networks.kernel.library import path_of, usable_builds
from train_procgen.networks.kernel.trunk import NativeTrunk
from train_procgen.networks.native import NativeConvolutions
from train_procgen.networks.spare_threads import SpareThreads
from train_procgen.networks.spec import NetworkSpec
from train_procgen.runtime.backend import tf

pytestmark = needs_kernel
# The sanitisers' test passes its own builds in this variable.
LIBRARIES = os.environ.get("KERNEL_LIBRARIES", "").split() or [*map(path_of, usable_builds())]
SPEC = NetworkSpec(depths=(16, 16), latent=4)


def random_case(seed, count, sides, channels, depths, fold=1):
    rng, shape = np.random.default_rng(seed), [side * fold * (4 << len(depths)) for side in sides]
    spec = NetworkSpec(obs_shape=(*shape, channels), depths=tuple(depths), space_to_depth=fold)
    weights = list(seeded_weights(spec).values())
    return (
        rng,
        rng.integers(256, size=(count, *shape, channels), dtype="u1"),
        weights[: 10 * len(depths)],
    )


def results(function, dtype, obs, weights, keys=None):
    """The output, and every weight's gradient under an uneven upstream gradient."""
    weights = [tf.constant(weight, dtype) for weight in weights]
    with tf.GradientTape() as tape:
        tape.watch(weights)
        output = function(tf.constant(obs), weights, keys)
    upstream = np.sin(np.arange(np.prod(output.shape))).reshape(output.shape)
    return [
        x.numpy() for x in (output, *tape.gradient(output, weights, tf.constant(upstream, dtype)))
    ]


def test_every_build_that_this_cpu_can_run_was_compiled():
    flags = Path("/proc/cpuinfo").read_text().split()
    fast = ["avx512"] * ("avx512dq" in flags) + ["avx2"] * ("avx2" in flags)
    assert usable_builds() == [*fast, "portable"]


@settings(max_examples=25)
@given(
    st.integers(0, 999),
    st.integers(1, 19),
    st.tuples(st.integers(1, 2), st.integers(1, 3)),
    st.sampled_from([1, 3, 6, 12]),
    st.lists(st.sampled_from([16, 32, 48]), min_size=1, max_size=2),
    st.sampled_from([0, 0.3]),
    st.booleans(),
)
def test_outputs_and_every_gradient(seed, count, sides, channels, depths, dropout, as_floats):
    rng, obs, weights = random_case(seed, count, sides, channels, depths)
    obs = np.float32(obs * 0.7) if as_floats else obs
    keys = tf.constant(draw_keys(rng, count, dropout)) if dropout else None
    exact = results(convolutions, tf.float64, obs, weights, keys)
    for library in LIBRARIES:
        found = results(NativeConvolutions(library), tf.float32, obs, weights, keys)
        errors = list(map(relative_error, found, exact))
        assert errors[0] < 2e-6
        assert max(errors[1:]) < 2e-5


@pytest.mark.parametrize(
    ("fold", "channels", "depths", "dropout", "as_floats"),
    [
        (2, 3, [16, 32], 0.3, False),
        (2, 6, [32], 0, False),
        (2, 4, [16], 0, True),
        (3, 1, [16], 0, False),
        (4, 3, [16], 0, True),
    ],
)
def test_outputs_and_every_gradient_on_folded_frames(fold, channels, depths, dropout, as_floats):
    rng, obs, weights = random_case(0, 7, (1, 2), channels, depths, fold)
    obs = np.float32(obs * 0.7) if as_floats else obs
    keys = tf.constant(draw_keys(rng, 7, dropout)) if dropout else None
    exact = results(convolutions, tf.float64, tf.nn.space_to_depth(obs, fold), weights, keys)
    definition = partial(convolutions, fold=fold)
    for function in (
        definition,
        *(NativeConvolutions(p, fold=fold) for p in LIBRARIES),
    ):
        errors = list(map(relative_error, results(function, tf.float32, obs, weights, keys), exact))
        assert errors[0] < 2e-6
        assert max(errors[1:]) < 2e-5


@pytest.mark.parametrize(
    ("count", "sides", "channels", "depths"),
    [(19, (1, 1), 16, [32]), (5, (2, 3), 48, [16]), (1, (1, 2), 32, [16, 48])],
)
def test_outputs_and_every_gradient_on_features(count, sides, channels, depths):
    rng, obs, weights = random_case(0, count, sides, channels, depths)
    arrays = [np.float32(rng.normal(size=obs.shape)), *weights]

    def results_of(function, dtype):
        return results(lambda _, given, keys: function(given[0], given[1:], keys), dtype, 0, arrays)

    exact = results_of(stages, tf.float64)
    for library in LIBRARIES:
        found = results_of(NativeConvolutions(library, takes_features=True), tf.float32)
        errors = list(map(relative_error, found, exact))
        assert errors[0] < 2e-6
        assert max(errors[1:]) < 2e-5


@pytest.mark.parametrize("library", LIBRARIES, ids=os.path.basename)
def test_single_frames_gradients_at_the_default_size(library):
    """A near-tie in a pool or a ReLU can flip in any one frame, so the median is held tight."""
    weights, native = (
        list(seeded_weights().values())[:30],
        NativeConvolutions(library),
    )

    def gradient(function, dtype, frame):
        return np.concatenate(
            [g.ravel() for g in results(function, dtype, frame[None], weights)[1:]]
        )

    errors = [
        relative_error(
            gradient(native, tf.float32, frame), gradient(convolutions, tf.float64, frame)
        )
        for frame in ONE_RANK["obs"][:9]
    ]
    print(np.median(errors), max(errors))
    assert np.median(errors) < 2e-5


@pytest.mark.parametrize("library", LIBRARIES, ids=os.path.basename)
def test_gradients_that_are_exactly_zero_stay_zero(library):
    """Adam with PPG's epsilon of 1e-8 takes a full step on a rounding error."""
    weights, obs = list(seeded_weights().values())[:30], ONE_RANK["obs"][:4]
    exact, found = (
        np.concatenate([g.ravel() for g in results(function, dtype, obs, weights)[1:]]) == 0
        for function, dtype in (
            (convolutions, tf.float64),
            (NativeConvolutions(library), tf.float32),
        )
    )
    print(exact.sum(), (exact != found).sum())
    assert exact.sum() > 1000 and (exact != found).sum() < exact.sum() / 200


@pytest.mark.parametrize("fold", [1, 2])
@pytest.mark.parametrize("library", LIBRARIES, ids=os.path.basename)
def test_a_frames_result_depends_on_neither_its_batch_nor_earlier_calls(library, fold):
    _, obs, weights = random_case(0, 21, (1, 1), 3, [16, 32], fold)
    flat, trunk = (
        np.concatenate([w.ravel() for w in weights]),
        NativeTrunk(library, obs.shape[1:], [16, 32], fold=fold),
    )
    few = trunk.forward(obs[18:], flat, None, keep=True)
    gradient = trunk.backward(obs[18:], few)
    np.testing.assert_array_equal(trunk.forward(obs, flat, None, keep=False)[18:], few)
    trunk.backward(obs, trunk.forward(obs, flat * np.nan, None, keep=True))
    np.testing.assert_array_equal(
        trunk.backward(obs[18:], trunk.forward(obs[18:], flat, None, keep=True)), gradient
    )


@pytest.mark.parametrize("fold", [1, 2])
def test_a_change_in_place_of_any_weight_is_seen_although_their_transforms_are_kept(fold):
    _, obs, weights = random_case(0, 2, (1, 1), 3, [16, 16], fold)
    flat = np.concatenate([w.ravel() for w in weights])
    make = partial(NativeTrunk, LIBRARIES[0], obs.shape[1:], [16, 16], fold=fold)
    used = make()
    for end in np.cumsum([w.size for w in weights]):
        flat[end - 1] += 0.5
        output = used.forward(obs, flat, None, keep=False)  # as acting does between two gradients
        np.testing.assert_array_equal(output, make().forward(obs, flat, None, keep=False))
        np.testing.assert_array_equal(
            *(t.backward(obs, t.forward(obs, flat, None, keep=True)) for t in (used, make()))
        )


@pytest.mark.parametrize("fold", [1, 2])
@pytest.mark.parametrize("library", LIBRARIES, ids=os.path.basename)
def test_a_nan_in_any_weight_or_pixel_reaches_the_output(library, fold):
    _, obs, weights = random_case(0, 1, (1, 1), 3, [16, 16], fold)
    trunk, ends = (
        NativeTrunk(library, obs.shape[1:], [16, 16], fold=fold),
        np.cumsum([w.size for w in weights]),
    )
    flat, frames = np.concatenate([w.ravel() for w in weights]), np.float32(obs)
    pixels = range(0, obs.size, 3 if fold == 1 else 13)
    for array, places in ((flat, ends - 1), (frames.reshape(-1), pixels)):
        for place in places:
            kept, array[place] = array[place], np.nan
            assert np.isnan(trunk.forward(frames, flat, None, keep=False)).any()
            array[place] = kept


@pytest.mark.parametrize(
    ("threads", "count", "shares"),
    [(8, 64, [8] * 8), (16, 64, [8] * 8), (3, 50, [16, 17, 17]), (4, 70, [17, 17, 18, 18])],
)
def test_spare_threads_share_the_frames_of_acting_and_change_nothing(
    threads, count, shares, monkeypatch
):
    rng = np.random.default_rng(0)
    inputs = {
        "obs": rng.integers(256, size=(count, 64, 64, 3), dtype="u1"),
        "dropout_keys": draw_keys(rng, count, 0.3),
    }
    alone, together = (
        make_agent("native", spec=SPEC, threads=n, microbatch_size=64).worker.policy
        for n in (1, threads)
    )
    expected, sizes, forward = alone.forward(inputs), [], NativeTrunk.forward
    all_at_once = threading.Barrier(len(shares), timeout=20)

    def spy(trunk, frames, *arguments, **options):
        sizes.append(len(frames))
        all_at_once.wait()
        return forward(trunk, frames, *arguments, **options)

    monkeypatch.setattr(NativeTrunk, "forward", spy)
    np.testing.assert_equal(together.forward(inputs), expected)
    assert sorted(sizes) == shares


def test_the_caller_runs_the_shares_that_no_thread_is_free_for():
    with ThreadPoolExecutor(1) as pool:
        tasks = [partial(np.array, [n]) for n in range(3)]
        assert list(pool.submit(SpareThreads(pool).concatenate, tasks).result(20)) == [0, 1, 2]


def test_a_nan_stops_the_run_before_the_weights():
    agent = make_agent("native", spec=SPEC)
    before, batch = joined(agent.worker.network.get_weights()), as_batch()
    batch["obs"] = np.float32(batch["obs"])
    batch["obs"][3, 5, 7, 0] = np.nan
    with pytest.raises(RunError, match="not finite"):
        agent.algorithm.learner.step(batch, lr=1e-3)
    np.testing.assert_array_equal(joined(agent.worker.network.get_weights()), before)


def test_shapes_and_types_are_checked_before_c_sees_them():
    _, obs, weights = random_case(0, 2, (1, 1), 3, [16])
    flat, trunk = (
        np.concatenate([w.ravel() for w in weights]),
        NativeTrunk(LIBRARIES[0], (8, 8, 3), [16]),
    )
    keys = draw_keys(np.random.default_rng(0), 2, 0.5)
    for arguments, words in (
        ((obs[:, :4], flat, None), "frames must be"),
        ((obs.astype("i8"), flat, None), "frames must be"),
        ((obs, flat[1:], None), "weights must be"),
        ((obs, flat.astype("f8"), None), "weights must be"),
        ((obs, flat, keys[:1]), "keys must be"),
        ((obs, flat, keys), "need labels"),
    ):
        with pytest.raises(ValueError, match=words):
            trunk.forward(*arguments, keep=True)
    output = trunk.forward(obs[::-1], flat, None, keep=False)  # a view is copied first
    with pytest.raises(ValueError, match="upstream must be"):
        trunk.backward(obs, output)
    np.testing.assert_array_equal(trunk.forward(obs, flat, None, keep=True)[::-1], output)
    with pytest.raises(ValueError, match="upstream must be"):
        trunk.backward(obs, output[:1])
    with pytest.raises(ValueError, match="frames must be"):
        trunk.backward(obs[:1], output)
    for shape, depths in (((12, 8, 3), [16]), ((8, 8, 3), [8]), ((8, 8, 0), [16])):
        with pytest.raises(ValueError, match="trunk"):
            NativeTrunk(LIBRARIES[0], shape, depths)
    with pytest.raises(ValueError, match="on features"):
        NativeTrunk(LIBRARIES[0], (8, 8, 3), [16], takes_features=True)
    on_features = NativeTrunk(LIBRARIES[0], (8, 8, 16), [16], takes_features=True)
    with pytest.raises(ValueError, match="features must be float32"):
        on_features.forward(np.zeros((1, 8, 8, 16), "u1"), flat, None, keep=False)


@pytest.mark.process
@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
def test_a_build_of_other_sources_is_refused(tmp_path):
    (tmp_path / "old.c").write_text("void stage_forward(void) {}")
    run(["cc", "-shared", "-fPIC", tmp_path / "old.c", "-o", tmp_path / "old.so"])
    with pytest.raises(UsageError, match="install this package again"):
        NativeTrunk(str(tmp_path / "old.so"), (8, 8, 3), [16])


def input_gradient_penalty(batch):
    frames = tf.cast(batch.frames, tf.float32)
    with tf.GradientTape() as tape:
        tape.watch(frames)
        values = batch.forward(frames).values
    return 1e4 * tf.reduce_sum(tf.square(tape.gradient(values, frames)), [1, 2, 3])


def weight_gradient_penalty(batch):
    with tf.GradientTape() as tape:
        values = batch.forward(batch.frames).values
    return tf.nn.l2_loss(tape.gradient(values, batch.weights["layer_1/kernel"]))


def in_a_loop(batch):
    def term(shift):
        return batch.forward(tf.roll(batch.frames, shift, 1)).values

    return tf.reduce_sum(tf.map_fn(term, tf.range(1, 3), fn_output_signature=tf.float32), 0)


@pytest.mark.parametrize(
    "term", ["drac", input_gradient_penalty, weight_gradient_penalty, in_a_loop]
)
def test_any_loss_has_the_gradient_that_it_has_in_tensorflow(term):
    spec = NetworkSpec(obs_shape=(8, 8, 3), depths=(16,), latent=8)
    batch = as_batch() | {
        "obs": np.random.default_rng(0).integers(256, size=(32, 8, 8, 3), dtype="u1")
    }

    def gradient(path, **config):
        agent = make_agent(path, spec=spec, weights=seeded_weights(spec), config=config)
        return joined(gradient_of(agent, batch)[0])

    options = {"regularizer": term, "regularizer_coef": 1}
    expected = gradient("direct", **options)
    assert relative_error(gradient("native", **options), expected) < 1e-4
    assert relative_error(gradient("direct"), expected) > 1e-3


def test_an_agent_that_is_dropped_takes_its_activations_and_graphs_along():
    def count_alive():
        for _ in range(2):  # the first pass releases what the second collects
            gc.collect()
        return sum(issubclass(type(each), NativeTrunk | tf.Graph) for each in gc.get_objects())

    def use_an_agent():
        gradient_of(make_agent("native", spec=SPEC), as_batch())

    use_an_agent()
    before = count_alive()
    use_an_agent()
    assert count_alive() == before


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("gcc"), reason="needs GCC")
def test_under_the_address_and_undefined_behaviour_sanitisers(tmp_path):
    flags = {"portable": "", "avx2": "-mavx2 -mfma", "avx512": "-mavx512f -mavx512dq -mfma"}
    common = "gcc -O1 -g -shared -fPIC -fsanitize=address,undefined -fno-sanitize-recover=all"
    for build in usable_builds():
        source = ROOT / "train_procgen" / "networks" / "kernel" / "stage.c"
        run([*common.split(), *flags[build].split(), source, "-o", tmp_path / f"{build}.so"])
    runtimes = (
        subprocess.check_output(["gcc", f"-print-file-name={name}"], text=True).strip()
        for name in ("libasan.so", "libstdc++.so")
    )
    env = {
        "LD_PRELOAD": " ".join(runtimes),
        "ASAN_OPTIONS": "detect_leaks=0:new_delete_type_mismatch=0",
    }
    env["KERNEL_LIBRARIES"] = " ".join(map(str, tmp_path.glob("*.so")))
    chosen = "every_gradient or single_frames or neither_its_batch or any_weight"
    print(run(python("-m", "pytest", "-qs", __file__, "-k", chosen), env=os.environ | env).stdout)
