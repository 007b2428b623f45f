"""The train command, under the real mpiexec."""

import json
import os
import pty
import re
from contextlib import suppress

import numpy as np
import pytest
from support import (
    CARTPOLE,
    PROGRAMS,
    TINY,
    assert_same_arrays,
    call,
    command,
    events,
    latest,
    needs_procgen,
    python,
    rows,
    run,
    started,
    timeless,
    train,
)

pytestmark = [needs_procgen, pytest.mark.process]

COLUMNS = {
    *("eplenmean", "eprewmean", "fps", "loss/approxkl", "loss/clipfrac", "loss/policy_entropy"),
    *("loss/policy_loss", "loss/value_loss", "misc/explained_variance", "misc/nupdates"),
    *("misc/serial_timesteps", "misc/time_elapsed", "misc/total_timesteps"),
    *("misc/global_timesteps", "time/games", "time/acting", "time/gradient", "time/allreduce"),
    *("time/optimizer", "time/evaluation", "time/logging", "time/saving"),
}


@pytest.mark.shared_ranks
def test_the_record(full_run):
    record = json.loads((full_run / "config.json").read_text())
    assert record["format_version"] == 6
    assert record["roles"] == ["learner", "learner", "test"]
    assert (record["settings"]["seed"], record["settings"]["global_timesteps"]) == (7, 768)
    assert record["launches"][0]["versions"]["tensorflow"].startswith("2.21")


@pytest.mark.shared_ranks
def test_the_logs(full_run):
    logs = {"train": rows(full_run / "progress.csv"), "test": rows(full_run / "progress-test.csv")}
    assert logs["test"][0].keys() == COLUMNS <= logs["train"][0].keys()
    for name, log in logs.items():
        counters = ("nupdates", "serial_timesteps", "total_timesteps", "global_timesteps")
        assert [[int(row[f"misc/{name}"]) for name in counters] for row in log] == [
            [n, 16 * n, 32 * n, 64 * n] for n in range(1, 13)
        ]
        assert float(log[0]["loss/policy_entropy"]) == pytest.approx(np.log(15), abs=0.02)
        steps, values = events(full_run / "tensorboard" / name, "loss/value_loss")
        assert steps == [64 * n for n in range(1, 13)]
        np.testing.assert_allclose(values, [float(r["loss/value_loss"]) for r in log], rtol=1e-6)
    for row in logs["test"]:
        assert float(row["loss/value_loss"]) > 1e-5 and float(row["time/optimizer"]) == 0


@pytest.mark.shared_ranks
def test_the_test_worker_plays_other_levels(full_run):
    from train_procgen.envs.procgen import make_procgen
    from train_procgen.settings.environment import EnvConfig

    games, levels = make_procgen(EnvConfig(env_name="starpilot"), 2, 0), []
    for rank in latest(full_run).progress["ranks"]:
        games.restore_state(rank["env"])
        levels.append([int(info["level_seed"]) for info in games.env.get_info()])
    assert max(levels[0] + levels[1]) < 200 <= min(levels[2])
    assert levels[0] != levels[1]


@pytest.mark.shared_ranks
def test_evaluation_keeps_the_best(full_run):
    scored = {
        int(row["misc/nupdates"]): float(row["eval_eprewmean"])
        for row in rows(full_run / "progress.csv")
        if row["eval_eprewmean"] and row["eval_train_eprewmean"]
    }
    assert list(scored) == [3, 6, 9, 12]
    best = max(scored, key=scored.get)
    assert latest(full_run).progress["best"] == {"update": best, "score": scored[best]}
    saved = {int(path.stem) for path in (full_run / "checkpoints").iterdir()}
    assert saved >= {4, 8, 12, best}
    assert (full_run / "videos" / f"best-{best:06d}.mp4").stat().st_size > 1000


@pytest.mark.shared_ranks
def test_a_pipe_gets_a_summary_and_one_plain_line_per_update(full_run):
    assert (full_run.parent / "stderr").read_text() == ""
    lines = (full_run.parent / "stdout").read_text().splitlines()
    summary = "\n".join(lines[:-12])
    for words in ("starpilot", "0 to 199", "2 learner(s), 1 test", "float32", "CPU", str(full_run)):
        assert summary.count(words) == 1
    for update, line in enumerate(lines[-12:], 1):
        assert re.fullmatch(rf"update {update}/12 .* return .* test .* steps/s .* left", line)


@pytest.mark.shared_ranks
def test_neither_a_test_worker_nor_evaluation_changes_what_the_learners_compute(tmp_path, full_run):
    train(tmp_path, 12, "--dropout", 0.1, ranks=2)
    assert_same_arrays(latest(tmp_path).weights, latest(full_run).weights)
    logs = timeless(tmp_path / "progress.csv"), timeless(full_run / "progress.csv")
    assert all(a.items() < b.items() for a, b in zip(*logs, strict=True))


def test_a_terminal_gets_a_bar_under_mpiexec_and_a_new_folder(tmp_path):
    argv = command("train", *CARTPOLE, "--total_timesteps", 64, ranks=2)
    ours, theirs = pty.openpty()
    shown = b""
    with started(argv, stdout=theirs, cwd=tmp_path, env=os.environ | {"TERM": "xterm"}) as job:
        os.close(theirs)
        with suppress(OSError):  # the end of a terminal's output
            while chunk := os.read(ours, 4096):
                shown += chunk
        assert job.wait() == 0
    os.close(ours)
    assert "━" in shown.decode() and b"2/2" in shown and b"steps/s" in shown
    assert b"update 1/2  steps" not in shown
    [folder] = (tmp_path / "logs").iterdir()
    assert "CartPole-v1" in folder.name and latest(folder).update == 2


@pytest.mark.shared_ranks
def test_all_ranks_start_from_a_checkpoint_on_several_games(tmp_path, small_checkpoint):
    flags = ("--env_name", "coinrun,starpilot", "--total_timesteps", 32)
    call("train", *TINY, *flags, "--load_path", small_checkpoint, cwd=tmp_path, ranks=2)
    [folder] = (tmp_path / "logs").iterdir()
    assert "coinrun-starpilot" in folder.name and latest(folder).network.latent == 8


def test_ranks_sleep_while_they_wait_and_divide_the_cores(all_cores):
    result = run(python(PROGRAMS / "waiting.py", ranks=3))
    report = json.loads(result.stdout)
    assert max(report["busy_share"]) < 0.2
    learners, tester = report["threads"][:2], report["threads"][2]
    assert (sum(learners), tester) == (max(2, report["cores"]), 1)
