"""The GPU's path, as far as a CPU can run it."""

import json
import re

import numpy as np
import pytest
from reference import ONE_RANK, as_batch, relative_error, samples, seeded_weights
from support import (
    PROGRAMS,
    TINY,
    assert_same_arrays,
    call,
    needs_procgen,
    rows,
    train,
)
from toys import SMALL, addon, gradient_of, make_agent, make_trainer, outputs_of

from train_procgen import Addon, EnvWrapper
from train_procgen.core import xla_engine
from train_procgen.core.device_frames import DeviceRows, LazyBatch
from train_procgen.core.learner import Learner
from train_procgen.core.stepper import Stepper
from train_procgen.runtime.backend import tf
from train_procgen.training import self_check
from train_procgen.training.self_check import TOLERANCES

pytestmark = needs_procgen
SHORT = {"env_name": "starpilot", "num_envs": 2, "nsteps": 4, "nminibatches": 2, "noptepochs": 2}
FRAME = 64 * 64 * 3


@pytest.fixture
def operations():
    """Every operation that is run or traced: its type, types by attribute, and whether eagerly."""
    from tensorflow.python.framework import op_callbacks, op_def_registry

    seen = set()

    def record(kind, inputs, attrs, outputs, op_name=None, graph=None):
        kind = tf.compat.as_str(kind)
        if definition := op_def_registry.get(kind):  # or it is a call of a compiled function
            given = dict(zip(attrs[::2], attrs[1::2], strict=True))
            names = {attr.name for attr in definition.attr if attr.type == "type"} & given.keys()
            types = {
                (name, tf.as_dtype(getattr(given[name], "type", given[name]))) for name in names
            }
            seen.add((kind, frozenset(types), graph is None))

    op_callbacks.add_op_callback(record)
    yield seen
    op_callbacks.remove_op_callback(record)


def has_kernel(kind, types, device):
    from tensorflow.python.framework.kernels import get_registered_kernels_for_op

    return any(
        kernel.device_type in device
        and all(
            dict(types)[rule.name].as_datatype_enum in rule.allowed_values.list.type
            for rule in kernel.constraint
            if rule.name in dict(types)
        )
        for kernel in get_registered_kernels_for_op(kind).kernel
    )


@pytest.mark.xla
@pytest.mark.slow
def test_every_operation_has_a_gpu_kernel_for_its_types(operations):
    every_flag = {"dropout": 0.1, "regularizer": ("l2", "drac"), "target_kl": 1.0}
    ppg = {"algorithm": "ppg", "ppg_policy_iterations": 1, "ppg_aux_epochs": 1, "noptepochs": 1}
    cartpole = {"env_name": "Pendulum-v1"}
    vectors = {"trunk": "mlp", "obs_shape": (3,), "dtype": "float32", "continuous": True}
    for settings, spec in (
        (every_flag, {}),
        (ppg, {}),
        (cartpole | {"optimizer": "rmsprop"}, vectors | {"actions": 1, "lstm": 2, "latent": 64}),
    ):
        spec = type(SMALL)(**vars(SMALL) | spec)
        trainer = make_trainer("xla", SHORT | settings, spec=spec, microbatch_size=2)
        trainer.run_update(), trainer.run_update()
        trainer.agent.learners["policy"].optimizer.export_state()
    assert {("Conv2D", False), ("ResourceScatterUpdate", False), ("Fill", True)} <= {
        (kind, is_eager) for kind, _, is_eager in operations
    }
    assert not has_kernel("Pack", {("T", tf.uint8)}, ["GPU"])  # so a lack would be noticed
    lacking = [
        (kind, dict(types), is_eager)
        for kind, types, is_eager in operations
        if not has_kernel(kind, types, ["GPU", "DEFAULT"] if is_eager else ["XLA_GPU_JIT"])
        and kind != "Placeholder"  # an argument
    ]
    assert not lacking


@pytest.mark.xla
@pytest.mark.slow
def test_the_built_in_network_needs_no_kernel_that_an_older_driver_cannot_load(operations):
    """TensorFlow's element-wise kernels, such as AddV2, are for an H100 only with CUDA 12.5."""
    config = SHORT | {"optimizer": "muon", "dropout": 0.1, "target_kl": 1.0}
    trainer = make_trainer("xla", config, spec=SMALL, microbatch_size=2)
    trainer.run_update()
    optimizer = trainer.agent.learners["policy"].optimizer
    optimizer.restore_state(optimizer.export_state()), optimizer.restore_state(None)
    moving_data = {"VarHandleOp", "AssignVariableOp", "ReadVariableOp", "Identity", "Fill"}
    assert {kind for kind, _, is_eager in operations if is_eager} <= moving_data


@pytest.mark.xla
def test_a_methods_code_runs_on_the_networks_device_and_leaves_tf32_as_it_was():
    settings, seen = tf.config.experimental, {}

    def note(hook, result=None):
        seen[hook] = tf.Variable(0.0).device[-5:], settings.tensor_float_32_execution_enabled()
        return result

    spy = addon(
        setup=lambda _: note("setup"),
        wrap_env=lambda _, env, rng: note("wrap_env", EnvWrapper(env, rng)),
        after_update=lambda *_: note("after_update", {}),
    )
    config = SHORT | {"addon": spy, "env_name": "CartPole-v1", "network": "mlp"}
    spec = type(SMALL)("mlp", (4,), 2, dtype="float32", latent=2)
    make_trainer("xla", config, spec=spec, device="/device:CPU:1").run_update()
    note("afterwards")
    assert seen.pop("afterwards") == ("CPU:0", True)
    assert seen == dict.fromkeys(("setup", "wrap_env", "after_update"), ("CPU:1", False))


@pytest.mark.xla
def test_a_batchs_small_arrays_go_up_as_one_and_arrive_unchanged(monkeypatch):
    floats = np.float32([[1e-45, -0.0], [np.inf, 1.5], [3, -2]])
    batch = {"x": floats[:, ::-1], "n": np.int64([-1, 0, 2**31 - 1]), "on": np.arange(3) == 1}
    batch |= {"obs": np.uint8([1, 2, 255]), "rate": 0.25}
    counts, lean_call = [], xla_engine.lean_call
    monkeypatch.setattr(
        xla_engine, "lean_call", lambda f: counts.append(len(f.inputs)) or lean_call(f)
    )
    engine = make_agent("xla", spec=SMALL).worker.policy.engine
    for name, value in batch.items():
        found = engine.compile(lambda b, name=name: b[name]).sum(batch).numpy()
        assert found.tobytes() == np.asarray(value, found.dtype).tobytes()
        assert found.dtype.kind == np.asarray(value).dtype.kind
    assert set(counts) == {2}  # the frames, and all else


class Blinding(Addon):
    def rewards(self, rollout):
        assert type(rollout["obs"]) is np.ndarray
        rollout["obs"][:] *= self.config.dropout == 0
        return rollout["rewards"]


@pytest.mark.xla
def test_frames_go_up_once_and_stay_unless_a_part_reads_them(monkeypatch):
    lean_call, uploaded, downloads, read = xla_engine.lean_call, [], [], DeviceRows.read
    monkeypatch.setattr(DeviceRows, "read", lambda rows: downloads.append(0) or read(rows))

    def counting(traced):
        def call(values):
            uploaded.extend(value.nbytes for value in values if isinstance(value, np.ndarray))
            return lean(values)

        lean = lean_call(traced)
        return call

    def trained(**settings):
        trainer = make_trainer("xla", SHORT | settings, spec=SMALL)
        trainer.run_update(), trainer.run_update()
        assert "obs" not in trainer.runner.run() and bool(downloads) == bool(settings)
        return trainer.agent.worker.network.get_weights()

    monkeypatch.setattr(xla_engine, "lean_call", counting)
    on_device = trained()
    assert sum(uploaded) // FRAME == 3 * 2 * (4 + 1)  # each rollout, and the frames after it
    assert_same_arrays(trained(addon=(Blinding,)), on_device)
    blind = trained(addon=(Blinding,), dropout=1e-9)["layer_0/kernel"]
    np.testing.assert_array_equal(
        blind, make_agent(spec=SMALL).worker.network.get_weights()["layer_0/kernel"]
    )


@pytest.mark.parametrize(
    "read",
    [
        lambda batch: batch["obs"],
        lambda batch: batch.get("obs"),
        lambda batch: batch.pop("obs"),
        lambda batch: dict(batch)["obs"],
        lambda batch: {**batch}["obs"],
        lambda batch: ({"x": 1} | batch.copy() | {"y": 2})["obs"],
        lambda batch: next(iter(batch.values())),
        lambda batch: next(iter(batch.items()))[1],
    ],
)
def test_however_a_batch_is_read_its_frames_are_a_numpy_array(read):
    source = tf.constant([[1], [2], [3]])
    found = read(LazyBatch(obs=DeviceRows(source, np.array([2, 0]), source.numpy)))
    assert type(found) is np.ndarray and found.tolist() == [[3], [1]]


class Keeping(Addon):
    """It passes for a built-in add-on, and reads each rollout's frames only after the next one."""

    __module__ = "train_procgen.methods.keeping"

    def transform(self, minibatch, rng):
        assert type(minibatch["obs"]) is np.ndarray
        return minibatch

    def after_update(self, rollout):
        self.rollouts = [*getattr(self, "rollouts", []), rollout]


@pytest.mark.xla
def test_any_addon_gets_numpy_frames_and_may_keep_them():
    def frames(path):
        trainer = make_trainer(path, SHORT | {"addon": Keeping, "lr": 0}, spec=SMALL)
        trainer.run_update(), trainer.run_update()
        return [rollout["obs"] for rollout in trainer.agent.addons[0].rollouts]

    np.testing.assert_array_equal(frames("xla"), frames("direct"))


@pytest.mark.xla
def test_evaluation_compiles_few_sizes(monkeypatch):
    sizes, lean_call = [], xla_engine.lean_call
    monkeypatch.setattr(
        xla_engine, "lean_call", lambda f: sizes.append(f.inputs[0].shape[0]) or lean_call(f)
    )
    double = xla_engine.XlaEngine(make_agent("xla", spec=SMALL).worker.policy.compute).compile(
        lambda b: 2 * b["x"]
    )
    for count in [*range(256, 0, -1), 2500]:
        assert double.concatenate({"x": np.arange(count)}, pad=True).tolist() == [
            *range(0, 2 * count, 2)
        ]
    assert sizes == [256, 64, 16, 1024]


@pytest.mark.xla
@pytest.mark.parametrize("error", ["ResourceExhaustedError", "InternalError"])
def test_a_minibatch_that_does_not_fit_is_halved_until_it_does(monkeypatch, capsys, error):
    error = getattr(tf.errors, error)

    def with_room_for(frames):
        def lean_call(traced):
            if traced.inputs[0].shape.num_elements() > frames:
                raise error(None, None, "Autotuning failed")
            return real(traced)

        monkeypatch.setattr(xla_engine, "lean_call", lean_call)
        return engine.compile(lambda batch: tf.reduce_sum(batch["x"]))

    real, engine = (
        xla_engine.lean_call,
        xla_engine.XlaEngine(make_agent("xla", spec=SMALL).worker.policy.compute),
    )
    assert with_room_for(30).sum({"x": np.arange(100)}) == 4950
    with pytest.raises(error):
        with_room_for(0).sum({"x": np.arange(2)})
    warnings = capsys.readouterr().err
    assert re.findall(r"--microbatch_size (\d+)", warnings) == ["50", "25", "1"]
    assert warnings.count("TensorFlow says: Autotuning failed") == 3


def to_tf32(x):
    bits = (tf.bitcast(x, tf.int32) + 2**12) & -(2**13)
    return tf.bitcast(bits, tf.float32)


def as_tensor_cores(product):
    """Round the factors of a product, and of its gradients' products, to 10 bits of mantissa."""
    rounded = tf.custom_gradient(lambda x: (to_tf32(x), tf.identity))
    with_rounded_gradient = tf.custom_gradient(lambda y: (tf.identity(y), to_tf32))
    return lambda a, b, *rest: with_rounded_gradient(product(rounded(a), rounded(b), *rest))


def test_what_tf32_costs_in_fidelity_by_emulation(monkeypatch):
    monkeypatch.setattr(tf.nn, "conv2d", as_tensor_cores(tf.nn.conv2d))
    monkeypatch.setattr(tf, "matmul", as_tensor_cores(tf.matmul))
    agent = make_agent(weights=seeded_weights())
    expected = np.column_stack([ONE_RANK["logits"], ONE_RANK["values"]])
    forward = relative_error(outputs_of(agent, ONE_RANK["obs"]), expected)
    gradients = samples(list(gradient_of(agent, as_batch())[0].values()))
    gradient = relative_error(gradients, ONE_RANK["grad_samples"])
    print(f"forward {forward:.1g}, gradient {gradient:.1g}")
    assert TOLERANCES["float32"]["forward"] < forward < TOLERANCES["tf32"]["forward"]
    assert TOLERANCES["float32"]["gradient"] < gradient < TOLERANCES["tf32"]["gradient"]


def test_tf32_needs_a_gpu_and_a_stored_run_goes_on_in_float32(tmp_path):
    assert "--precision tf32" in train(tmp_path, 1, "--precision", "tf32", code=2).stderr
    train(tmp_path, 1)
    record = json.loads((tmp_path / "config.json").read_text())
    record["settings"]["precision"] = record["launches"][0]["precision"] = "tf32"
    (tmp_path / "config.json").write_text(json.dumps(record))
    resumed = call("train", "--resume", "--log_dir", tmp_path, "--total_timesteps", 64)
    assert "precision changes from tf32 to float32" in resumed.stderr


@pytest.mark.shared_ranks
@pytest.mark.slow
def test_learners_on_gpus_do_not_wait_for_a_slow_test_worker(tmp_path):
    flags = ("--nsteps", 100, "--total_timesteps", 600, "--test_worker_interval", 2)
    result = call(PROGRAMS / "slow_tester.py", *TINY, *flags, "--log_dir", tmp_path, ranks=2)
    played = [int(row["misc/rollout_steps"]) for row in rows(tmp_path / "progress-test.csv")]
    assert len(played) == len(rows(tmp_path / "progress.csv")) == 3 and 1 <= max(played) < 50
    assert result.stderr.count("their returns lag") == 1


@pytest.mark.slow
@pytest.mark.shared_ranks
def test_check_has_a_row_for_each_rank():
    shown = call("check", ranks=2).stdout
    assert len(re.findall(r"^[01] .* CPU .* float32 .* \d+$", shown, re.MULTILINE)) == 2
    assert "MPICH" in shown and "tensorflow      2.21" in shown and shown.endswith("All agree.\n")


@pytest.mark.parametrize(
    ("algorithms", "learner"),
    [
        pytest.param(["ppo2"], "policy", marks=pytest.mark.learning),
        pytest.param(list(self_check.ALGORITHMS), "aux", marks=pytest.mark.slow),
    ],
)
def test_check_fails_on_what_is_one_percent_off(monkeypatch, algorithms, learner):
    def faulty_gradient(self, minibatch):
        is_faulty = self.name == learner and self._worker.policy.compute.microbatch_size
        return gradient(self, minibatch) * np.float32(1.01 if is_faulty else 1)

    def faulty_step(self, flat, lr):
        is_faulty = self.rule_name == "Muon" and self._compute.microbatch_size
        return step(self, flat, lr * (1.01 if is_faulty else 1))

    gradient, step = Learner.gradient, Stepper.apply
    monkeypatch.setattr(Learner, "gradient", faulty_gradient)
    monkeypatch.setattr(Stepper, "apply", faulty_step)
    monkeypatch.setattr(self_check, "ALGORITHMS", algorithms)
    result = call("check", code=1)
    assert "MPICH" in result.stdout and result.stdout.count("0.01 WRONG") == 2
    assert result.stderr.endswith(
        f": the {learner} gradient on rank 0; muon: two steps on rank 0\n"
    )
