"""The options beyond the baseline, all at once, through the real commands."""

import json
import os
import re
import shlex
import shutil
import socket
import sys
from pathlib import Path

import numpy as np
import pytest
from support import ROOT, assert_same_run, command, latest, needs_procgen, rows, run, training

pytestmark = needs_procgen
EVERYTHING = shlex.split(
    "--network impoola --depths 1 2 --width 2 --lstm 4 --frame_stack 2 --dropout 0.1 "
    "--curriculum plr --num_levels 6 --regularizer l2 --regularizer drac --optimizer rmsprop "
    "--lr_schedule linear --cliprange_schedule linear --target_kl 1e-7 --lr 0.05 --noptepochs 3 "
    "--test_worker_interval 3 --save_interval 7 --eval_interval 6 --eval_episodes 2"
)


@pytest.fixture(scope="module")
def everything(tmp_path_factory):
    folder = tmp_path_factory.mktemp("everything") / "run"
    assert "eval_train_eprewmean" in run(training(folder, 12, *EVERYTHING, ranks=3)).stdout
    return folder


def test_it_is_all_in_effect(everything):
    stored, log = latest(everything), rows(everything / "progress.csv")
    assert (stored.network.trunk, stored.network.depths) == ("impoola", (2, 4))
    assert stored.weights["layer_0/kernel"].shape == (3, 3, 6, 2)
    steps = [int(row["misc/optimizer_steps"]) for row in log]  # whole, so the learners agreed
    assert sum(steps) == stored.optimizer["step"] and min(steps) < 6 and max(steps) > 1
    assert all(float(row["loss/l2"]) > 0 and float(row["loss/drac"]) > 0 for row in log)
    first, second, tester = stored.progress["ranks"]
    [table] = first["levels"]["tables"]
    assert int(log[-1]["plr/scored_levels"]) == np.isfinite(table["scores"]).sum() > 2
    episodes = sum(len(rank["episodes"]["recent"]) for rank in (first, second))
    assert table["started"].max() + 1 == episodes + 4  # one table has both learners' episodes
    assert "plr/scored_levels" not in rows(everything / "progress-test.csv")[0] and tester["games"]


def test_it_resumes_exactly_and_on_other_ranks(tmp_path, everything):
    folder = shutil.copytree(everything, tmp_path / "run")
    for path in (folder / "checkpoints").iterdir():
        if int(path.stem) > 7:
            path.unlink()
    resume = ("train", "--resume", "--log_dir", folder)
    assert "not exact" not in run(command(*resume, ranks=3)).stderr
    assert_same_run(folder, everything)

    assert "linear schedule" in run(command(*resume, "--global_timesteps", 13 * 64)).stderr
    before, after = (int(row["plr/scored_levels"]) for row in rows(folder / "progress.csv")[-2:])
    assert after >= before


def test_the_path_alone_is_enough_to_play_it(tmp_path, everything):
    flags = ("--episodes", 2, "--precision", "float32", "--json", "out.json")
    run(command("evaluate", everything, "--seed", 7, *flags), cwd=tmp_path)
    seen, unseen = json.loads((tmp_path / "out.json").read_text())["results"]
    last = rows(everything / "progress.csv")[-1]
    assert seen["mean_length"] == float(last["eval_train_eplenmean"])
    assert unseen["mean_length"] == float(last["eval_eplenmean"])

    run(command("dropout", everything, "--rates", 0, 0.5, "--samples", 2, *flags), cwd=tmp_path)
    off, on, averaged, _, dropped = json.loads((tmp_path / "out.json").read_text())["results"]
    assert off["mean_length"] == on["mean_length"] == averaged["mean_length"]
    assert dropped["value_std"] > 1e-6 > averaged["value_std"]
    assert "3 frames" in run(command("render", everything, "--max_steps", 3), cwd=tmp_path).stdout


def test_the_page_on_ones_own_idea(tmp_path):
    page = (ROOT / "docs" / "extending.md").read_text()
    code, shell = (re.search(rf"```{kind}\n(.*?)```", page, re.S)[1] for kind in ("python", "sh"))
    assert len(code.splitlines()) <= 20
    (tmp_path / "idea.py").write_text(code)
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    assert run(["sh", "-ec", shell], cwd=tmp_path, env=os.environ | {"PATH": path}).stderr == ""
    terms = [float(row["loss/dimming"]) for row in rows(tmp_path / "logs/idea/progress.csv")]
    assert len(terms) == 2 and terms[-1] > 0

    (tmp_path / "idea.py").write_text("open('imported', 'w')")
    again = ("train", "--resume", "--log_dir", "logs/idea", "--total_timesteps", 256)
    for argv, flag in (
        (again, "--network"),
        ((*again, "--network", "idea:trunk"), "--regularizer"),
        (("train", "--load_path", "logs/idea"), "--network"),
        (("render", "logs/idea"), "--network"),
    ):
        assert flag in run(command(*argv), 2, cwd=tmp_path).stderr
    assert not (tmp_path / "imported").exists()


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
