"""The shipped script, on a real Slurm."""

import pytest
from slurm import needs_slurm, one_node_slurm
from support import ROOT, TINY, latest, needs_procgen, rows, wait_until

pytestmark = [needs_procgen, needs_slurm, pytest.mark.slow]


@pytest.mark.parametrize("mpi", ["none", "pmix"])
def test_the_time_limit_saves_and_requeues_and_scancel_only_saves(tmp_path_factory, tmp_path, mpi):
    folder, output = tmp_path / "a run", tmp_path / "output"

    def wait_for_update(update):
        wait_until(lambda: len(rows(folder / "progress.csv")) >= update, seconds=120)

    with one_node_slurm(tmp_path_factory.mktemp("slurm"), mpi) as slurm:
        job = slurm(
            *("sbatch", "--parsable", "--ntasks=2", "--cpus-per-task=1", f"--output={output}"),
            *(ROOT / "examples" / "train.sbatch", *TINY, "--log_dir", folder),
        )
        assert slurm.field(job, "NumNodes") in ("1", "1-1")
        wait_for_update(2)
        slurm("scontrol", "update", f"JobId={job}", "TimeLimit=2")  # so the warning is now due
        slurm.wait_for(job, "PENDING")
        saved = latest(folder).update
        assert saved == len(rows(folder / "progress.csv")) and slurm.field(job, "Restarts") == "1"

        slurm("scontrol", "update", f"JobId={job}", "TimeLimit=60")
        slurm.start_again(job)
        wait_for_update(saved + 2)
        slurm("scancel", job)
        slurm.wait_for(job, "CANCELLED")
        assert slurm.field(job, "Restarts") == "1" and not slurm("squeue", "-h")
    assert latest(folder).update == len(rows(folder / "progress.csv")) > saved
    shown = output.read_text()
    assert "2 learner(s)" in shown and f"resuming after update {saved}" in shown
