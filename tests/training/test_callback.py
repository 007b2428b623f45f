"""run_experiment's callback, with which a tuner watches a run and prunes it."""

import numpy as np
import pytest
from support import assert_same_run, call, latest, rows

from train_procgen import run_experiment
from train_procgen.storage.record import read_record

POLE = {"env_name": "CartPole-v1", "num_envs": 2, "nsteps": 16, "nminibatches": 2, "seed": 0}
POLE |= {"total_timesteps": 128, "resume": True}


def test_it_gets_each_row_and_ends_the_run_by_returning_true(tmp_path):
    def callback(row):
        seen.append(row)
        return np.int64(row["misc/nupdates"]) == 3 if len(seen) > 1 else "only True ends it"

    seen = []
    for _ in range(2):
        run_experiment(log_dir=tmp_path, callback=callback, **POLE)
    for given, logged in zip(seen, rows(tmp_path / "progress.csv"), strict=True):
        assert {name: str(value) for name, value in given.items()} == logged
    record = read_record(tmp_path)
    assert (latest(tmp_path).update, record.finished, record.ending.by) == (3, 3, "the callback")


def test_its_exception_comes_through_and_the_run_can_go_on(tmp_path):
    with pytest.raises(ZeroDivisionError):
        run_experiment(
            log_dir=tmp_path / "a", callback=lambda r: 1 / (r["misc/nupdates"] - 2), **POLE
        )
    assert latest(tmp_path / "a").update == 2
    for name in "ab":
        run_experiment(log_dir=tmp_path / name, **POLE)
    assert_same_run(tmp_path / "a", tmp_path / "b")
    with pytest.raises(ValueError, match="function of one argument"):
        run_experiment(callback=lambda: None, **POLE)


@pytest.mark.shared_ranks
def test_the_first_learner_decides_for_all_ranks(tmp_path):
    (tmp_path / "prune.py").write_text(
        "from train_procgen import run_experiment\n"
        f"run_experiment(log_dir='run', test_worker_interval=2, **{POLE},\n"
        "    callback=lambda row: print('called') or row['test/misc/nupdates'] == 2)"
    )
    assert call(tmp_path / "prune.py", ranks=2, cwd=tmp_path).stdout.count("called") == 2
    assert read_record(tmp_path / "run").finished == 2
