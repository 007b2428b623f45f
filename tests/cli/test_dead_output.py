"""Failing to print never costs a result."""

import json
import os
import pty
import select
import signal

import pytest
from support import (
    CARTPOLE,
    STORED_RUN,
    command,
    latest,
    needs_procgen,
    rows,
    started,
    training,
    wait_until,
)

pytestmark = [needs_procgen, pytest.mark.process]


def logged(folder):
    return len(rows(folder / "progress.csv"))


def test_a_closed_terminal_and_then_sighup_save_the_run(tmp_path):
    ours, theirs = pty.openpty()
    options = {"stdout": theirs, "stderr": theirs, "env": os.environ | {"TERM": "xterm"}}
    without_nohup = ["env", "--default-signal=HUP"]  # in case the tests themselves run under it
    with started([*without_nohup, *training(tmp_path, 10**6, base=CARTPOLE)], **options) as job:
        os.close(theirs)
        while not logged(tmp_path):
            assert job.poll() is None
            if select.select([ours], [], [], 0.02)[0]:
                os.read(ours, 4096)
        os.close(ours)
        goal = logged(tmp_path) + 3
        wait_until(lambda: logged(tmp_path) >= goal, job)
        job.send_signal(signal.SIGHUP)
        assert job.wait(10) == 75
    assert latest(tmp_path).update == logged(tmp_path)


@pytest.mark.slow
def test_under_nohup_sighup_is_ignored_and_a_closed_pipe_changes_nothing(tmp_path):
    with started(["nohup", *training(tmp_path, 20, base=CARTPOLE)]) as job:
        assert job.stdout.readline().startswith("game")
        job.stdout.close()
        job.send_signal(signal.SIGHUP)
        assert (job.wait(120), job.stderr.read()) == (0, "")
    assert latest(tmp_path).update == 20


@pytest.mark.slow  # test_stopping.py has a job go on without its reader, though not to its end
def test_mpiexec_is_given_nothing_that_it_cannot_pass_on(tmp_path):
    with started(training(tmp_path, 3, base=CARTPOLE, ranks=2)) as job:
        job.stdout.close()
        assert job.wait(120) == 0
    assert latest(tmp_path).update == 3


@pytest.mark.slow
def test_evaluate_writes_its_files_with_nobody_reading(tmp_path):
    argv = command("evaluate", STORED_RUN, "--episodes", 1, "--json", tmp_path / "out.json")
    with started(argv) as job:
        job.stdout.close()
        job.stderr.close()
        assert job.wait(120) == 0
    assert len(json.loads((tmp_path / "out.json").read_text())["results"]) == 2
