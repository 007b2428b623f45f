"""Weights & Biases, offline and against a port that refuses."""

import os
import socket

import pytest
from support import latest, needs_procgen, rows, run, training

pytestmark = [needs_procgen, pytest.mark.process]


def with_wandb(folder, small_checkpoint, **variables):
    home = {f"WANDB_{kind}_DIR": str(folder.parent / kind) for kind in ("CONFIG", "CACHE", "DATA")}
    env = os.environ | home | {"WANDB_ERROR_REPORTING": "false"} | variables
    flags = ("--wandb_project", "a project", "--load_path", small_checkpoint, "--video_best")
    evaluation = ("--eval_interval", 2, "--eval_episodes", 1, "--test_worker_interval", 2)
    return run(training(folder, 2, *flags, *evaluation, ranks=2), env=env)


def test_wandb_offline_gets_settings_columns_and_videos_once(tmp_path, small_checkpoint):
    assert with_wandb(tmp_path / "run", small_checkpoint, WANDB_MODE="offline").stderr == ""
    [stored] = (tmp_path / "run" / "wandb").glob("offline-run-*")
    [records], [video] = stored.glob("*.wandb"), stored.rglob("*.mp4")
    last = rows(tmp_path / "run" / "progress.csv")[-1]
    words = ("a project", "starpilot", "test/eprewmean", "eval_eprewmean", last["loss/value_loss"])
    assert [word for word in words if word.encode() not in records.read_bytes()] == []
    assert video.read_bytes() == (tmp_path / "run" / "videos" / "best-000002.mp4").read_bytes()


def test_wandb_without_a_connection_leaves_the_run_whole(tmp_path, small_checkpoint):
    with socket.socket() as deaf:  # bound but not listening, so it refuses every connection
        deaf.bind(("127.0.0.1", 0))
        server = {"WANDB_BASE_URL": f"http://127.0.0.1:{deaf.getsockname()[1]}", "no_proxy": "*"}
        result = with_wandb(tmp_path / "run", small_checkpoint, WANDB_API_KEY="0" * 40, **server)
    assert "warning: wandb" in result.stderr and latest(tmp_path / "run").update == 2
