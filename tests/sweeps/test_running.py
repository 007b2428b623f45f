"""Real sweeps: killed, failing, extended, and on Slurm."""

import json
import re
import shlex
import shutil

import pytest
from slurm import needs_slurm, one_node_slurm
from studies import report_of
from support import (
    ROOT,
    SCRIPT,
    alive,
    assert_same_run,
    call,
    command,
    family,
    latest,
    needs_procgen,
    rows,
    run,
    started,
    wait_until,
)

pytestmark = needs_procgen
TINY = "num_envs = 2\nnsteps = 16\nnminibatches = 2\nnoptepochs = 1\ndepths = [2, 2]\n"
QUICK = "[evaluate]\nepisodes = 2\nmax_steps = 60\n"


def states(folder):
    shown = call("sweep", "study.toml", "--status", cwd=folder).stdout
    return dict(re.findall(r"^(\S+/seed-\d) +(\w+)", shown, re.MULTILINE))


@pytest.mark.process
def test_the_page_from_an_idea_to_the_table_with_a_kill_on_the_way(tmp_path):
    page = (ROOT / "docs" / "paper.md").read_text()
    study = re.search(r"```toml\n(.*?)```", page, re.S)[1].replace('"all"', '["starpilot"]')
    study = study.replace("[0, 1, 2]", "[0]").replace(
        '200"\n', f'200"\n{TINY}total_timesteps = 1280\n'
    )
    (tmp_path / "study.toml").write_text(study + QUICK)
    (tmp_path / "trial.toml").write_text(re.findall(r"```toml\n(.*?)```", page, re.S)[1])
    shutil.copy(ROOT / "examples" / "rad.py", tmp_path)
    lines = "".join(re.findall(r"```sh\n(.*?)```", page, re.S)).replace("\\\n", "").splitlines()
    listing, running, status, graph = (shlex.split(line)[1:] for line in lines)
    assert "2 run(s) of 2,560 steps" in call(*listing, cwd=tmp_path).stdout
    assert "2 run(s) of 128 steps" in call("sweep", "trial.toml", "--dry_run", cwd=tmp_path).stdout

    first = tmp_path / "logs/study/PPO/starpilot/seed-0"
    with started([SCRIPT, *running], cwd=tmp_path) as job:
        wait_until(lambda: rows(first / "progress.csv"), job, pause=0.005)
        processes = family(job)
        cores = [set(process.cpu_affinity()) for process in processes]
        job.kill()
        wait_until(lambda: not alive(processes), seconds=30)
    assert len(cores) == 2 and (cores[0].isdisjoint(cores[1]) or len(cores[0] | cores[1]) == 1)
    wait_until(lambda: states(tmp_path)["PPO/starpilot/seed-0"] == "stopped", seconds=10)
    assert 0 < latest(first).update < 40

    finishing = call(*running, cwd=tmp_path).stdout
    assert call(*status, cwd=tmp_path).stdout.endswith("2 done\n")
    assert "2 done, 0 to do" in call(*running, cwd=tmp_path).stdout
    call("train", "--config", first, "--log_dir", tmp_path / "unbroken")
    assert_same_run(first, tmp_path / "unbroken")

    assert "from stored evaluations" in call(*graph, cwd=tmp_path).stdout
    _, test = json.loads((first / "evaluations.json").read_text())["results"]
    scores = rf"train [\d.]+, test {test['mean_return']:.2f}"
    assert re.search(rf"PPO/starpilot/seed-0: done \([12] of 2\), {scores}\n", finishing)
    table = (tmp_path / "table.tex").read_text()
    assert r"game & PPO & PPO \& RAD \\" in table and "IQM difference over PPO" in table
    assert re.search(rf"starpilot & (\\textbf\{{)?{test['mean_return']:.2f}\}}? & ", table)
    assert len(rows(tmp_path / "seeds.csv")) == 2
    if shutil.which("pdflatex"):
        run(["pdflatex", "-halt-on-error", "-interaction=nonstopmode", "table.tex"], cwd=tmp_path)

    (tmp_path / "study.toml").write_text(study.replace("[0]", "[0, 1]") + "[methods.New]\n" + QUICK)
    assert sorted(states(tmp_path).values()) == ["done"] * 2 + ["waiting"] * 4


@pytest.mark.process
@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_a_failed_run_stops_no_other_and_is_reported_at_the_end(tmp_path, ranks):
    (tmp_path / "study.toml").write_text(
        f'log_dir = "logs"\ngames = "starpilot"\nseeds = [0]\n[settings]\n{TINY}'
        "num_levels = 5\ntotal_timesteps = 96\nsave_interval = 1\n"
        "[methods.Bad]\nlr = 1e30\n[methods.Good]\n"
        f"ranks = {ranks}\n{QUICK}checkpoint = 'all'"
    )
    result = run(command("sweep", "study.toml"), 1, cwd=tmp_path)
    assert "1 of 2 run(s) failed" in result.stderr and "not finite" in result.stderr
    assert list(states(tmp_path).values()) == ["failed", "done"]
    graph = report_of(tmp_path, "logs/Good", "--split", "test")
    assert "curves are from stored evaluations" in graph.stdout
    assert graph.rows[0]["steps"] == 96 * ranks


@needs_slurm
@pytest.mark.slow
def test_a_job_array_requeues_one_task_and_goes_on_after_scancel(tmp_path_factory, tmp_path):
    def write(steps):
        (tmp_path / "study.toml").write_text(
            f'log_dir = "my logs"\ngames = "starpilot"\nseeds = [0, 1]\nranks = 2\n'
            f"[settings]\n{TINY}"
            f'total_timesteps = {steps}\n[methods."it\'s $(PPO)"]\n{QUICK}[slurm]\ntime = 60'
        )

    def sweep(*flags):
        return slurm(SCRIPT, "sweep", "study.toml", *flags, cwd=tmp_path)

    folders = [tmp_path / f"my logs/it-s-PPO/starpilot/seed-{seed}" for seed in range(2)]
    write(32 * 200)
    with one_node_slurm(tmp_path_factory.mktemp("slurm"), "pmix") as slurm:
        array = re.search(r"submitted job (\d+)", sweep("--slurm"))[1]
        assert "2 with Slurm, 0 to do" in sweep("--slurm")
        wait_until(lambda: all(rows(folder / "progress.csv") for folder in folders), seconds=120)
        slurm("scancel", "--batch", "--signal=USR1", f"{array}_1")  # as the time limit does
        slurm.wait_for(f"{array}_1", "PENDING")
        assert "1 running, 1 waiting" in sweep("--status")
        slurm("scancel", f"{array}_0")
        slurm.wait_for(f"{array}_0", "CANCELLED")
        assert all(0 < latest(f).update == len(rows(f / "progress.csv")) < 200 for f in folders)

        slurm.start_again(f"{array}_1")
        assert "an array of 1 run(s)" in sweep("--slurm")
        wait_until(lambda: not slurm("squeue", "-h"), pause=1)
        assert sweep("--status").endswith("2 done")
    assert report_of(tmp_path, "my logs").runs == {"it's $(PPO)": 2}
