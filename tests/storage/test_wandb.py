"""Weights & Biases, offline and against a port that refuses."""

import socket

import pytest
from support import latest, needs_procgen, rows, train

pytestmark = [needs_procgen, pytest.mark.process]


@pytest.fixture
def with_wandb(tmp_path):
    def with_wandb(updates, *flags, ranks=None, **variables):
        home = {f"WANDB_{kind}_DIR": str(tmp_path / kind) for kind in ("CONFIG", "CACHE", "DATA")}
        variables |= home | {"WANDB_ERROR_REPORTING": "false"}
        flags = (tmp_path / "run", updates, "--wandb_project", "a project", *flags)
        return train(*flags, ranks=ranks, variables=variables)

    return with_wandb


@pytest.mark.shared_ranks
def test_wandb_offline_gets_settings_columns_and_videos_once(tmp_path, with_wandb):
    flags = ("--eval_interval", 2, "--eval_episodes", 1, "--test_worker_interval", 2)
    assert with_wandb(2, *flags, "--video_best", ranks=2, WANDB_MODE="offline").stderr == ""
    [stored] = (tmp_path / "run" / "wandb").glob("offline-run-*")
    [records], [video] = stored.glob("*.wandb"), stored.rglob("*.mp4")
    last = rows(tmp_path / "run" / "progress.csv")[-1]
    words = ("a project", "starpilot", "test/eprewmean", "eval_eprewmean", last["loss/value_loss"])
    assert [word for word in words if word.encode() not in records.read_bytes()] == []
    assert video.read_bytes() == (tmp_path / "run" / "videos" / "best-000002.mp4").read_bytes()


@pytest.mark.slow
def test_a_resume_does_not_send_its_repeated_updates_again(tmp_path, with_wandb, capfd):
    with_wandb(3, "--save_interval", 1, WANDB_MODE="offline")
    [first] = (tmp_path / "run" / "wandb").glob("offline-run-*")
    first.rename(tmp_path / "first")
    (tmp_path / "run" / "checkpoints" / "000003.safetensors").unlink()
    with_wandb(4, "--resume", WANDB_MODE="offline")
    [records] = (tmp_path / "run" / "wandb").glob("offline-run-*/*.wandb")
    losses = [row["loss/value_loss"].encode() for row in rows(tmp_path / "run" / "progress.csv")]
    assert [loss in records.read_bytes() for loss in losses] == [False, False, False, True]
    assert capfd.readouterr().err == ""  # nor does the process that wandb runs in say anything


@pytest.mark.slow
def test_wandb_without_a_connection_leaves_the_run_whole(tmp_path, with_wandb):
    with socket.socket() as deaf:  # bound but not listening, so it refuses every connection
        deaf.bind(("127.0.0.1", 0))
        server = {"WANDB_BASE_URL": f"http://127.0.0.1:{deaf.getsockname()[1]}", "no_proxy": "*"}
        result = with_wandb(2, WANDB_API_KEY="0" * 40, WANDB_INIT_TIMEOUT="1", **server)
    assert "warning: wandb" in result.stderr and latest(tmp_path / "run").update == 2
