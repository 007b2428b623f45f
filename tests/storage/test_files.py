"""Checkpoints, ours and baselines', and logs: what opens, and what is refused and why."""

import io
import os
import pickle
import struct

import joblib
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from reference import ONE_RANK, minibatch, seeded_weights
from support import STORED_RUN, assert_same_arrays, call, needs_procgen, rows

from train_procgen import load_model
from train_procgen.errors import DamagedCheckpointError, UsageError
from train_procgen.networks.spec import NetworkSpec
from train_procgen.storage import checkpoint as our_format
from train_procgen.storage.baselines import read_baselines_checkpoint
from train_procgen.storage.files import write_whole
from train_procgen.storage.folder import RunFolder
from train_procgen.storage.logs import Log, read_rows
from train_procgen.storage.lookup import open_checkpoint

SMALL = NetworkSpec(depths=(2, 3, 3, 2), latent=5)
STORED = (STORED_RUN / "checkpoints" / "000004.safetensors").read_bytes()


def as_baselines(weights, adam=None):
    stored = {}
    for name, weight in weights.items():
        theirs = f"ppo2_model/pi/{name}" if name.startswith("layer") else f"ppo2_model/{name}"
        stored[f"{theirs}:0"] = weight
        if adam:
            stored |= {f"{theirs}/Adam:0": adam["m"][name], f"{theirs}/Adam_1:0": adam["v"][name]}
    if adam:
        stored["beta1_power:0"] = np.float32(0.9) ** np.float32(adam["step"] + 1)
        stored["beta2_power:0"] = np.float32(0.999) ** np.float32(adam["step"] + 1)
    return stored


def dumped(value):
    file = io.BytesIO()
    joblib.dump(value, file)
    return file.getvalue()


THEIRS = dumped(as_baselines(seeded_weights(SMALL)))


def test_baselines_checkpoint_goes_on_with_its_adam(tmp_path):
    (tmp_path / "00001").write_bytes(dumped(as_baselines(seeded_weights())))
    model = load_model(tmp_path / "00001", precision="float32")
    np.testing.assert_allclose(model.value(ONE_RANK["obs"]), ONE_RANK["values"], atol=2e-5)
    stats = [model.train(5e-4, 0.2, *minibatch())]
    adam = model._agent.algorithm.learner.optimizer.export_state()
    (tmp_path / "00002").write_bytes(dumped(as_baselines(model.get_weights(), adam)))
    model.load(tmp_path)
    stats += [model.train(5e-4, 0.2, *minibatch()) for _ in range(2)]
    np.testing.assert_allclose(stats, ONE_RANK["stats"][0], rtol=0, atol=2e-4)


def test_depths_are_read_from_the_shapes_and_the_game_is_asked_for(tmp_path):
    (path := tmp_path / "model.pkl").write_bytes(THEIRS)
    checkpoint = open_checkpoint(path)
    assert (checkpoint.network, checkpoint.optimizer) == (SMALL, None)
    assert_same_arrays(checkpoint.weights, seeded_weights(SMALL))
    for name in ("evaluate", "dropout", "render"):
        assert "give --env_name" in call(name, path, code=2, cwd=tmp_path).stderr


SIGMOID_FORK = """
import keras
import tensorflow as tf

class Trunk(keras.layers.Layer):
    def __init__(self, named):
        super().__init__()
        names = [f"layer_{n}" if named else None for n in range(6)]
        dense = keras.layers.Dense(5, "relu", name=names[5])
        convs = [keras.layers.Conv2D(2, 3, padding="same", name=name) for name in names[:5]]
        self.parts = [dense, *convs] if named else [*convs, dense]
        self.order = [1, 2, 3, 4, 5, 0] if named else range(6)

    def call(self, x):
        first, a, b, c, d, dense = (self.parts[index] for index in self.order)
        x = tf.nn.max_pool2d(first(x / 255), 3, 2, "SAME")
        x = x + b(ACTIVATION(a(ACTIVATION(x))))
        x = x + d(ACTIVATION(c(ACTIVATION(x))))
        return dense(tf.nn.relu(tf.reshape(x, [-1, 2048])))

ACTIVATION = tf.sigmoid
def sigmoid():
    return Trunk(True)
"""


@pytest.fixture
def fork(tmp_path):
    """A fork's numbered checkpoints, and its network."""
    (tmp_path / "checkpoints").mkdir()
    weights = seeded_weights(NetworkSpec(depths=(2,), latent=5))
    adam = {"step": 3, "m": weights, "v": {name: w**2 for name, w in weights.items()}}
    for name in ("00010", "00020"):
        (tmp_path / "checkpoints" / name).write_bytes(dumped(as_baselines(weights, adam)))
    (tmp_path / "trunk.py").write_text(SIGMOID_FORK)
    return tmp_path


@pytest.mark.parametrize("named", [True, False])
def test_baselines_weights_go_into_the_network_that_is_given(fork, named, capsys):
    source, obs = {}, ONE_RANK["obs"][:4]
    exec(SIGMOID_FORK, source)
    assumed = load_model(fork, precision="float32").value(obs)
    assert "ReLU is assumed" in capsys.readouterr().err

    def values():
        model = load_model(fork, precision="float32", network=lambda: source["Trunk"](named))
        assert model._agent.algorithm.learner.optimizer.export_state()["step"] == 3
        return model.value(obs)

    assert np.abs(values() - assumed).min() > 1e-3
    source["ACTIVATION"] = source["tf"].nn.relu
    np.testing.assert_allclose(values(), assumed, atol=1e-5)


@needs_procgen
def test_the_commands_say_what_they_assume_of_baselines_checkpoints(fork):
    flags = ("checkpoints", "--env_name", "starpilot", "--episodes", 1, "--max_steps", 2)
    shown = call("evaluate", *flags, "--checkpoint", "all", cwd=fork)
    assert "at update 10" in shown.stdout and "at update 20" in shown.stdout
    assert shown.stderr.count("ReLU is assumed") == 1
    assert "ReLU" not in call("evaluate", *flags, "--network", "trunk:sigmoid", cwd=fork).stderr
    flags = ("--load_path", "checkpoints", "--num_envs", 1, "--nsteps", 8, "--total_timesteps", 8)
    assert "give --env_name" in call("train", *flags, cwd=fork, code=2).stderr
    assert "ReLU is assumed" in call("train", *flags, "--env_name", "maze", cwd=fork).stderr


@pytest.mark.parametrize("hidden_in_an_array", [False, True])
def test_a_file_that_would_run_code_is_refused(tmp_path, hidden_in_an_array):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    payload = np.array([Payload()], object) if hidden_in_an_array else Payload()
    joblib.dump({"ppo2_model/pi/w:0": payload}, tmp_path / "model")
    with pytest.raises(UsageError, match="Nothing in it was run"):
        load_model(tmp_path / "model")
    assert not (tmp_path / "ran").exists()
    joblib.load(tmp_path / "model")
    assert (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b"", "empty"),
        (b"<!DOCTYPE html>", "web page"),
        (THEIRS[: len(THEIRS) // 2], "cut off"),
        (STORED[: len(STORED) // 2], "cut off"),
        (struct.pack("<Q", 2**60) + b"{}", "damaged"),
        (b"\x80\x05\x96" + struct.pack("<Q", 2**60), "damaged"),
        (dumped(np.zeros(70_000, "u1")).replace(b"Jp\x11\x01\x00", b"J\xff\xff\xff\x7f"), "needs"),
        (pickle.dumps([1.0]), "holds a list"),
        (dumped({"weight": np.zeros(3)}), "not baselines' ppo2"),
        (dumped(as_baselines(seeded_weights(SMALL) | {"pi/lstm": np.zeros(1)})), "no place"),
        (dumped(as_baselines(seeded_weights(SMALL) | {"vf/b": np.zeros(2)})), "vf/b"),
        (dumped(as_baselines(seeded_weights(SMALL) | {"vf/b": np.full(1, np.nan)})), "not finite"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_other_files_get_their_cause(tmp_path, content, words):
    (tmp_path / "file").write_bytes(content)
    with pytest.raises(UsageError, match=f"cannot load .*file: .*{words}"):
        open_checkpoint(tmp_path / "file")


@settings(max_examples=300)
@given(st.integers(0, len(THEIRS) - 1), st.integers(1, 255))
def test_any_damage_to_a_pickle_is_an_error_of_ours(position, flip):
    content = bytearray(THEIRS)
    content[position] ^= flip
    try:
        checkpoint = read_baselines_checkpoint(bytes(content))
    except UsageError as error:
        assert str(error)
    else:
        assert checkpoint.network == SMALL


@settings(max_examples=200)
@given(st.one_of(st.integers(0, 30_000), st.integers(0, len(STORED) - 1)), st.integers(0, 7))
def test_any_flipped_bit_in_our_checkpoint_is_found(tmp_path_factory, position, bit):
    content = bytearray(STORED)
    content[position] ^= 1 << bit
    (path := tmp_path_factory.getbasetemp() / "flipped.safetensors").write_bytes(content)
    with pytest.raises(DamagedCheckpointError):
        open_checkpoint(path)


def test_a_newer_format_or_an_absurd_size_is_refused(tmp_path, monkeypatch):
    path, checkpoint = tmp_path / "file", our_format.Checkpoint(SMALL, seeded_weights(SMALL))
    with monkeypatch.context() as patch:
        patch.setattr(our_format, "FORMAT_VERSION", 99)
        our_format.write_checkpoint(path, checkpoint)
    with pytest.raises(UsageError, match=r"version 99.*upgrade"):
        open_checkpoint(path)
    object.__setattr__(checkpoint, "network", NetworkSpec(depths=(60_000,) * 4))
    our_format.write_checkpoint(path, checkpoint)
    with pytest.raises(UsageError, match="60000"):
        open_checkpoint(path)


def test_a_late_column_keeps_the_earlier_rows(tmp_path):
    log = Log(tmp_path / "log.csv", tmp_path / "events", [])
    for update, extra in ((1, {}), (2, {"late": 0.1}), (3, {})):
        counters = ("misc/nupdates", "misc/global_timesteps", "misc/time_elapsed")
        log.write(dict.fromkeys(counters, update) | extra)
    written = [(row["misc/nupdates"], row["late"]) for row in rows(tmp_path / "log.csv")]
    assert written == [("1", ""), ("2", "0.1"), ("3", "")]


def test_a_log_that_was_saved_again_reads_the_same_or_names_the_line(tmp_path):
    text, path = (STORED_RUN / "progress.csv").read_text(), tmp_path / "log.csv"
    path.write_bytes(text.replace("\n", "\r\n").rstrip().encode("utf-8-sig"))
    assert read_rows(path, 4) == read_rows(STORED_RUN / "progress.csv", 4) != []
    for damaged in (text.replace(",", ";"), text.replace("\n", "\n" + "9" * 10**6, 1)):
        path.write_text(damaged)
        with pytest.raises(UsageError, match=r"line \d is not as the run wrote it"):
            read_rows(path, 4)


def test_writing_goes_through_a_link_and_spares_other_runs(tmp_path):
    (tmp_path / "link").symlink_to(tmp_path / "target")
    write_whole(tmp_path / "link", b"new")
    assert (tmp_path / "link").is_symlink() and (tmp_path / "target").read_bytes() == b"new"
    in_flight = tmp_path / "other" / "checkpoints" / ".000009.safetensors.1.partial"
    in_flight.parent.mkdir(parents=True)
    in_flight.touch()
    RunFolder(tmp_path).rewind(0)
    assert in_flight.exists()


def test_a_folder_whose_run_never_began_is_removed(tmp_path):
    folder = RunFolder(tmp_path / "new")
    folder.lock()
    with pytest.raises(UsageError, match="another job"):
        RunFolder(tmp_path / "new").lock()
    folder.release()
    assert not list(tmp_path.iterdir())
