"""The runs that ship: their scores are as the manual says, and the agent plays and trains on."""

import json
import shutil

import numpy as np
import pytest
from support import ROOT, call, command, latest, needs_procgen, rows, started, wait_until

SHIPPED = ROOT / "logs" / "reference"


def score(log):
    return np.mean([float(row["eprewmean"]) for row in rows(log)[-10:]])


def table_rows_of(folder, page):
    lines = (ROOT / "docs" / page).read_text().splitlines()
    table = [line.split("|")[2:-1] for line in lines if line.startswith(f"| `{folder.name}` |")]
    assert table
    return table


def is_rounded(cell, value):
    """Whether a cell is the value to two decimals. A tie, such as 4.475, may round either way."""
    return cell.strip() in {f"{value - 1e-9:.2f}", f"{value + 1e-9:.2f}"}


@pytest.mark.parametrize("folder", sorted(SHIPPED.iterdir()), ids=lambda folder: folder.name)
def test_the_manual_has_the_scores_of_the_logs(folder):
    [(_, length, train, _, test, _)] = table_rows_of(folder, "fidelity.md")
    assert int(length.split()[0]) == len(rows(folder / "progress.csv"))
    assert is_rounded(train, score(folder / "progress.csv"))
    assert is_rounded(test, score(folder / "progress-test.csv"))


def test_the_manual_has_the_effect_of_the_auxiliary_phase():
    log = rows(ROOT / "logs" / "methods" / "starpilot-ppg" / "progress.csv")
    assert [row["misc/nupdates"] for row in log if row["loss/aux_kl"]] == ["33"]
    for column, form in (("misc/explained_variance", ".2f"), ("eprewmean", ".1f")):
        before, after = np.reshape([float(row[column]) for row in log[24:]], (2, 8)).mean(axis=1)
        assert f"from {before:{form}} to {after:{form}}" in (ROOT / "docs/methods.md").read_text()


@needs_procgen
@pytest.mark.learning
@pytest.mark.parametrize("episodes", [25, pytest.param(100, marks=pytest.mark.slow)])
def test_the_agent_earns_what_its_log_says(tmp_path, episodes):
    flags = ("--episodes", episodes, "--num_levels", 200, "--json", tmp_path / "out.json")
    call("evaluate", SHIPPED / "starpilot", *flags)
    [result] = json.loads((tmp_path / "out.json").read_text())["results"]
    error = result["std_return"] / np.sqrt(episodes)
    assert abs(result["mean_return"] - score(SHIPPED / "starpilot" / "progress.csv")) < 4 * error


@needs_procgen
@pytest.mark.slow
@pytest.mark.process
def test_a_copy_of_the_long_run_goes_on_towards_the_papers_budget(tmp_path, all_cores):
    folder = shutil.copytree(SHIPPED / "starpilot", tmp_path / "starpilot")
    log = folder / "progress.csv"
    before = rows(log)
    with started(command("train", "--log_dir", folder, "--resume", ranks=2)) as job:
        wait_until(lambda: len(rows(log)) > len(before), job, seconds=900, pause=1)
        job.terminate()
        out, err = job.communicate(timeout=60)
    assert job.returncode == 75, err
    assert "for 1,525 update(s)" in out and "restart" not in out + err
    assert rows(log)[:-1] == [row | {"misc/grad_norm": ""} for row in before]
    checkpoint = latest(folder)
    assert checkpoint.update == len(before) + 1
    assert checkpoint.optimizer["step"] == 3 * 8 * checkpoint.update  # epochs x minibatches
    *earlier, new = [float(row["eprewmean"]) for row in rows(log)[-51:]]
    assert abs(new - np.mean(earlier)) < 4 * np.std(earlier)
