"""Signals, kills, exceptions and full disks, under the real mpiexec.

Each case starts its own ranks. So one of each kind runs on CartPole, and the slow ones on Procgen.
"""

import signal
import time
from contextlib import contextmanager
from pathlib import Path

import psutil
import pytest
from support import (
    CARTPOLE,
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

pytestmark = [needs_procgen, pytest.mark.process]


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def case_name(value):
    return value[1] if isinstance(value, list) else getattr(value, "name", None)


@contextmanager
def running(folder, *flags, until, base=CARTPOLE, ranks=2):
    """An endless job, once `until()` holds. None of its processes may outlive the block."""
    with started(training(folder, 10**6, *flags, base=base, ranks=ranks), cwd=PROGRAMS) as job:
        wait_until(until, job)
        processes = family(job)
        try:
            yield job
            wait_until(lambda: not alive(processes), seconds=30)
        finally:
            kill(processes)


def has_logged(folder, updates):
    return lambda: len(rows(folder / "progress.csv")) >= updates


@pytest.mark.parametrize(
    ("number", "target", "base", "ranks"),
    [
        (signal.SIGINT, "launcher", CARTPOLE, 2),
        (signal.SIGUSR1, "test worker", CARTPOLE, 2),
        slow(signal.SIGUSR1, "launcher", TINY, 3),
        slow(signal.SIGTERM, "test worker", TINY, 3),
    ],
    ids=case_name,
)
def test_a_signal_in_mid_update_saves_the_last_whole_one(tmp_path, number, target, base, ranks):
    flags = ("--algorithm", "stuck:InSecondUpdate", "--test_worker_interval", ranks)
    is_stuck = (tmp_path / "stuck").exists
    with running(tmp_path, *flags, until=is_stuck, base=base, ranks=ranks) as job:
        (job if target == "launcher" else ranks_of(job)[-1]).send_signal(number)
        out, err = job.communicate(timeout=10)
    assert (job.returncode, err) == (75, "")
    assert out.count("stopped by") == 1
    assert latest(tmp_path).update == len(rows(tmp_path / "progress.csv")) == 1
    assert latest(tmp_path).optimizer["step"] == 2  # the first update's two minibatches


def test_a_signal_during_start_up(tmp_path):
    flags = ("--algorithm", "stuck:InSetup")
    with running(tmp_path, *flags, until=(tmp_path / "stuck").exists) as job:
        job.terminate()
        _, err = job.communicate(timeout=10)
    assert job.returncode == 75 and err.count("before training began") == 1


def test_max_hours(tmp_path, monkeypatch):
    """The clock jumps by two hours during the third update."""
    real_time, log = time.time, tmp_path / "progress.csv"
    monkeypatch.setattr(time, "time", lambda: real_time() + 7200 * (len(rows(log)) >= 2))
    age = (real_time() - psutil.Process().create_time()) / 3600
    result = train(tmp_path, 10**6, "--max_hours", age + 1, code=75)
    assert "stopped by --max_hours with 2 of" in result.stdout
    assert latest(tmp_path).update == len(rows(log)) == 2


@pytest.mark.parametrize(
    ("victim", "base"),
    [("proxy", CARTPOLE), slow("rank", TINY), slow("launcher", TINY)],
    ids=case_name,
)
def test_a_kill_leaves_no_process_and_no_lock(tmp_path, victim, base):
    with running(tmp_path, "--save_interval", 1, until=has_logged(tmp_path, 2), base=base) as job:
        job.stdout.close()  # which the job outlives, unlike the kill
        wait_until(has_logged(tmp_path, len(rows(tmp_path / "progress.csv")) + 20), job)
        again = call("train", "--resume", "--log_dir", tmp_path, code=2)
        assert "being written by another job" in again.stderr
        rank = ranks_of(job)[1]
        {"rank": rank, "proxy": rank.parent(), "launcher": psutil.Process(job.pid)}[victim].kill()
        job.communicate(timeout=30)
    assert job.returncode != 0
    again = call("train", "--resume", "--log_dir", tmp_path, "--max_hours", 1e-9, code=75)
    assert f"resuming after update {latest(tmp_path).update}" in again.stdout


@pytest.mark.parametrize(("faulty", "base"), [("12", CARTPOLE), slow("2", TINY)], ids=case_name)
def test_an_exception_ends_the_job_and_is_shown_once(tmp_path, faulty, base):
    """Rank 0 waits for the others meanwhile."""
    flags = ("--log_dir", tmp_path, "--test_worker_interval", 3)
    with started(python(PROGRAMS / "faulty.py", faulty, *base, *flags, ranks=3)) as job:
        wait_until((tmp_path / "config.json").exists, job)
        processes = family(job)
        wait_until(has_logged(tmp_path, 1))
        _, err = job.communicate(timeout=30)
    assert job.returncode == 1
    assert err.count("Traceback") == err.count("ZeroDivisionError: a planted fault") == 1
    assert any(err.startswith(f"rank {rank} failed") for rank in faulty)
    wait_until(lambda: not alive(processes), seconds=30)


def test_a_non_finite_loss_stops_the_run_before_a_checkpoint(tmp_path):
    flags = ("--lr", 1e30, "--save_interval", 1)
    [message] = run(training(tmp_path, 5, *flags, base=CARTPOLE, ranks=2), 1).stderr.splitlines()
    assert "not finite" in message
    assert not list((tmp_path / "checkpoints").iterdir())


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
def test_a_full_disk_names_the_file_and_leaves_the_last_checkpoint(tmp_path):
    flags = ("--save_interval", 1, "--keep_checkpoints", 1)
    with running(tmp_path, *flags, until=has_logged(tmp_path, 1)) as job:
        root = ranks_of(job)[0]
        root.suspend()
        wait_until(lambda: root.status() == psutil.STATUS_STOPPED)
        doomed = len(rows(tmp_path / "progress.csv")) + 2
        (tmp_path / "checkpoints" / f".{doomed:06d}.safetensors.{root.pid}.partial").symlink_to(
            "/dev/full"
        )
        root.resume()
        _, err = job.communicate(timeout=60)
    assert job.returncode == 1
    assert f"{doomed:06d}.safetensors: No space left on device" in err and "Traceback" not in err
    assert latest(tmp_path).update == doomed - 1
