"""Signals, kills, exceptions and full disks, under the real mpiexec."""

import signal
import time
from contextlib import contextmanager
from pathlib import Path

import psutil
import pytest
from support import (
    PROGRAMS,
    TINY,
    alive,
    call,
    family,
    kill,
    latest,
    needs_procgen,
    python,
    ranks_of,
    rows,
    run,
    started,
    train,
    training,
    wait_until,
)

from train_procgen.settings.user_code import UserCode
from train_procgen.storage.folder import RunFolder
from train_procgen.training.start import start_or_resume

pytestmark = [needs_procgen, pytest.mark.process]


@pytest.fixture
def running(tmp_path, small_checkpoint):
    """An endless job of two learners and a test worker, once it has logged its first update."""

    @contextmanager
    def running(*flags, ranks=3):
        flags = ("--load_path", small_checkpoint, "--test_worker_interval", 3, *flags)
        with started(training(tmp_path, 10**6, *flags, ranks=ranks)) as job:
            wait_until(lambda: rows(tmp_path / "progress.csv"), job)
            processes = family(job)
            try:
                yield job
                wait_until(lambda: not alive(processes), seconds=30)
            finally:
                kill(processes)

    return running


@pytest.mark.parametrize(
    ("number", "rank"), [(signal.SIGINT, None), (signal.SIGUSR1, None), (signal.SIGTERM, 2)]
)
def test_a_signal_in_mid_update_saves_the_last_whole_one(tmp_path, running, number, rank):
    with running("--noptepochs", 50) as job:
        (job if rank is None else ranks_of(job)[rank]).send_signal(number)
        out, err = job.communicate(timeout=10)
    assert (job.returncode, err) == (75, "")
    assert out.count("stopped by") == 1
    assert latest(tmp_path).update == len(rows(tmp_path / "progress.csv")) == 1


def test_a_signal_during_start_up(tmp_path):
    with started(training(tmp_path / "run", 10, ranks=2)) as job:
        wait_until((tmp_path / "run").exists, job)
        job.terminate()
        job.communicate(timeout=10)
    assert job.returncode == 75


def test_max_hours(tmp_path, monkeypatch):
    """The clock jumps by two hours during the third update."""
    real_time, log = time.time, tmp_path / "progress.csv"
    monkeypatch.setattr(time, "time", lambda: real_time() + 7200 * (len(rows(log)) >= 2))
    age = (real_time() - psutil.Process().create_time()) / 3600
    result = train(tmp_path, 10**6, "--max_hours", age + 1, code=75)
    assert "stopped by --max_hours with 2 of" in result.stdout
    assert latest(tmp_path).update == len(rows(log)) == 2


@pytest.mark.parametrize("victim", ["rank", "proxy", "launcher"])
def test_a_kill_leaves_no_process_and_no_lock(tmp_path, running, victim):
    with running("--save_interval", 1, ranks=2) as job:
        wait_until(lambda: len(rows(tmp_path / "progress.csv")) > 1, job)
        again = call("train", "--resume", "--log_dir", tmp_path, code=2)
        assert "being written by another job" in again.stderr
        rank = ranks_of(job)[1]
        {"rank": rank, "proxy": rank.parent(), "launcher": psutil.Process(job.pid)}[victim].kill()
        job.communicate(timeout=30)
    assert job.returncode != 0
    folder = RunFolder(tmp_path)
    assert start_or_resume(UserCode({"resume": True}), 2, folder).done >= 1
    folder.release()


@pytest.mark.parametrize("faulty", ["2", "012"])
def test_an_exception_ends_the_job_and_is_shown_once(tmp_path, small_checkpoint, faulty):
    flags = ("--log_dir", tmp_path, "--test_worker_interval", 3, "--load_path", small_checkpoint)
    with started(python(PROGRAMS / "faulty.py", faulty, *TINY, *flags, ranks=3)) as job:
        wait_until(lambda: rows(tmp_path / "progress.csv"))
        processes = family(job)
        _, err = job.communicate(timeout=30)
    assert job.returncode == 1
    assert err.count("Traceback") == err.count("ZeroDivisionError: a planted fault") == 1
    assert any(err.startswith(f"rank {rank} failed") for rank in faulty)
    wait_until(lambda: not alive(processes), seconds=30)


def test_a_non_finite_loss_stops_the_run_before_a_checkpoint(tmp_path, small_checkpoint):
    flags = ("--lr", 1e30, "--save_interval", 1, "--load_path", small_checkpoint)
    [message] = run(training(tmp_path, 5, *flags, ranks=2), 1).stderr.splitlines()
    assert "not finite" in message
    assert not list((tmp_path / "checkpoints").iterdir())


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
def test_a_full_disk_names_the_file_and_leaves_the_last_checkpoint(tmp_path, running):
    with running("--save_interval", 1, "--keep_checkpoints", 1, ranks=2) as job:
        root = ranks_of(job)[0]
        root.suspend()
        doomed = len(rows(tmp_path / "progress.csv")) + 2
        (tmp_path / "checkpoints" / f".{doomed:06d}.safetensors.{root.pid}.partial").symlink_to(
            "/dev/full"
        )
        root.resume()
        _, err = job.communicate(timeout=60)
    assert job.returncode == 1
    assert f"{doomed:06d}.safetensors: No space left on device" in err and "Traceback" not in err
    assert latest(tmp_path).update == doomed - 1
