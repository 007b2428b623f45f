"""Nothing in a run folder is lost, and nothing in it is trusted over the checkpoint."""

import errno
import json
import os
import resource
import shutil
import tempfile
from pathlib import Path

import pytest
from support import assert_same_run, call, cut_back, latest, needs_procgen, rows, train
from tensorboard.backend.event_processing import event_accumulator, plugin_event_accumulator

from train_procgen import load_model
from train_procgen.storage.files import write_whole
from train_procgen.training.trainer import Trainer

pytestmark = needs_procgen


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    """Four updates, each with its checkpoint. Not to be changed."""
    folder = tmp_path_factory.mktemp("whole") / "run"
    train(folder, 4, "--save_interval", 1, "--eval_interval", 2, "--eval_episodes", 1)
    return folder


@pytest.fixture
def cut(whole, tmp_path):
    return cut_back(whole, 3, tmp_path / "run")


def resume(folder, *flags, code=0):
    return call("train", "--resume", "--log_dir", folder, *flags, code=code)


def edit_settings(folder, **changes):
    content = json.loads((folder / "config.json").read_text())
    content["settings"] |= changes
    (folder / "config.json").write_text(json.dumps(content))


def test_a_sorted_log_keeps_its_rows_and_a_copy_of_the_users_version(whole, cut):
    header, *lines = (cut / "progress.csv").read_text().splitlines(keepends=True)
    users = "".join([header, *reversed(lines), "mean of the above" + "," * header.count(",")])
    (cut / "progress.csv").write_text(users)
    assert "set-aside-" in resume(cut).stdout
    assert_same_run(cut, whole)
    [copy] = cut.glob("set-aside-*/progress.csv")
    assert copy.read_text() == users


@pytest.mark.long
def test_rows_are_set_aside_only_if_they_cannot_be_computed_again(whole, cut, tmp_path):
    resume(cut)
    assert not list(cut.glob("set-aside-*"))
    other = cut_back(whole, 3, tmp_path / "other")
    assert "not exact" in resume(other, "--microbatch_size", 3).stderr
    [copy] = other.glob("set-aside-*/progress.csv")
    assert rows(copy) == rows(whole / "progress.csv")


@pytest.mark.parametrize(
    "change",
    [
        *({"num_levels": 500}, {"lr": 0.1}, {"lstm": 2}, {"env_name": "maze"}, {"seed": 1}),
        *({"num_envs": 4}, {"best_by": "mean_minus_std"}, {"timesteps_per_proc": 999}),
        {"global_timesteps": 96, "timesteps_per_proc": 96},
    ],
    ids=lambda change: next(iter(change)),
)
def test_an_edited_config_is_refused_by_name(cut, change):
    edit_settings(cut, **change)
    assert f"on {next(iter(change))} " in resume(cut, code=2).stderr


def test_a_checkpoint_of_another_run_or_update_is_refused(whole, cut, tmp_path):
    last = cut / "checkpoints" / "000004.safetensors"
    shutil.copy(cut / "checkpoints" / "000001.safetensors", last)
    assert "it holds update 1" in resume(cut, code=2).stderr
    train(tmp_path / "twin", 4)  # the same settings and seed
    shutil.copy(tmp_path / "twin" / "checkpoints" / last.name, last)
    assert "run_id" in resume(cut, code=2).stderr
    assert "run_id" in call("evaluate", cut, "--episodes", 1, "--max_steps", 1).stderr


def test_the_best_checkpoints_measure_cannot_change_while_evaluation_is_off(cut):
    edit_settings(cut, eval_interval=0)
    assert "--best_by" in resume(cut, "--best_by", "mean_minus_std", code=2).stderr


@pytest.mark.parametrize(
    "output",
    [
        *("run/checkpoints/000002.safetensors", "run/checkpoints/000009.safetensors"),
        *("disk/000001.safetensors", "run/checkpoints/../config.json", "alias/progress.csv"),
        *("link-to-link", "run/progress-test.csv", "run/.lock", "run/tensorboard/train/x"),
    ],
)
def test_no_output_lands_on_a_runs_own_file(cut, tmp_path, output):
    (cut / "checkpoints").rename(tmp_path / "disk")
    (cut / "checkpoints").symlink_to(tmp_path / "disk")
    (tmp_path / "alias").symlink_to("run")
    (tmp_path / "link").symlink_to("run/config.json")
    (tmp_path / "link-to-link").symlink_to("link")
    for argv in (("evaluate", "run", "--json"), ("graph", "--csv")):
        assert "belongs to a run" in call(*argv, output, code=2, cwd=tmp_path).stderr


def test_a_model_is_not_saved_over_a_runs_file(cut, tmp_path, monkeypatch):
    model = load_model(cut)
    for name in ("config.json", "checkpoints/000002.safetensors"):
        with pytest.raises(ValueError, match="belongs to a run"):
            model.save(cut / name)
    monkeypatch.setenv("HOME", str(tmp_path))
    for _ in range(2):
        model.save("~/m")
    assert (tmp_path / "m").is_file() and load_model("~/m").frame_stack == 1


@pytest.mark.long
def test_other_programs_files_survive_a_start_a_resume_and_pruning(tmp_path):
    names = [
        "tensorboard/train/events.out.tfevents.1700000000.host.42.0.v2",
        ".scores.json.7.partial",
    ]
    for name in names:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text("theirs")
    train(tmp_path, 1)
    for name in (strays := ["checkpoints/0", "checkpoints/2026"]):
        (tmp_path / name).write_text("theirs")
    train(tmp_path, 3, "--resume", "--save_interval", 1, "--keep_checkpoints", 1)
    assert {(tmp_path / name).read_text() for name in names + strays} == {"theirs"}
    assert latest(tmp_path).update == 3


@pytest.mark.parametrize("reader", [event_accumulator, plugin_event_accumulator])
def test_a_tensorboard_that_stays_open_does_not_double_back(cut, reader):
    curves = reader.EventAccumulator(str(cut / "tensorboard" / "train")).Reload()
    resume(cut, "--timesteps_per_proc", 5 * 32)
    points = getattr(curves.Reload(), "Scalars" if reader is event_accumulator else "Tensors")
    assert [point.step for point in points("fps")] == [32, 64, 96, 128, 160]


@pytest.mark.skipif(not Path("/dev/shm").is_dir(), reason="needs a second file system")
def test_a_damaged_checkpoint_on_another_disk_is_set_aside(cut):
    with tempfile.TemporaryDirectory(dir="/dev/shm") as disk:
        (cut / "checkpoints").symlink_to(shutil.move(cut / "checkpoints", disk))
        (cut / "checkpoints" / "000004.safetensors").write_text("damaged")
        resume(cut)
    [aside] = cut.glob("set-aside-*/000004.safetensors")
    assert aside.read_text() == "damaged"


def test_a_file_system_that_cannot_sync_is_no_failure(tmp_path, monkeypatch):
    def fail_with(code):
        def fsync(_descriptor):
            raise OSError(code, os.strerror(code))

        monkeypatch.setattr(os, "fsync", fsync)

    fail_with(errno.EINVAL)
    write_whole(tmp_path / "file", b"whole")
    fail_with(errno.EIO)
    with pytest.raises(RuntimeError, match="Input/output"):
        write_whole(tmp_path / "file", b"lost")
    assert (tmp_path / "file").read_bytes() == b"whole"


@pytest.mark.parametrize("flags", [(), ("--resume",)])
def test_a_run_that_did_no_update_blocks_nothing(tmp_path, monkeypatch, flags):
    with monkeypatch.context() as patch:
        patch.setattr(Trainer, "run_update", lambda *_: bytearray(2**60))
        [message] = train(tmp_path, 4, "--num_envs", 8, *flags, code=1).stderr.splitlines()
        assert "not enough memory" in message
        resume(tmp_path, code=1)
        assert json.loads((tmp_path / "config.json").read_text())["settings"]["num_envs"] == 8
    train(tmp_path, 1, *flags)
    assert latest(tmp_path).settings["num_envs"] == 2


@pytest.mark.parametrize("flags", ["--num_envs 1024", "--width 64"])
def test_ulimit_counts_in_the_memory_check(tmp_path, monkeypatch, flags):
    limits = {resource.RLIMIT_AS: (4 * 10**9,) * 2}
    monkeypatch.setattr(resource, "getrlimit", lambda kind: limits.get(kind, (-1, -1)))
    monkeypatch.setattr("train_procgen.runtime.host.memory_limit", lambda: 10**12)
    assert "ulimit" in call("train", *flags.split(), code=2, cwd=tmp_path).stderr
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("name", "file", "start"),
    [
        ("graph", "a.csv", b"eprewmean"),
        ("evaluate", "a", b"\x80"),
        ("evaluate", "a.safetensors", b""),
    ],
)
def test_a_huge_file_is_refused_at_a_stated_limit(tmp_path, name, file, start):
    (tmp_path / file).write_bytes(start)
    os.truncate(tmp_path / file, 6 * 10**12)  # it takes no room on the disk
    assert "the limit of" in call(name, file, code=2, cwd=tmp_path).stderr
