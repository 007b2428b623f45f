"""The runs that ship: their scores are as the manual says, and the agent plays and trains on."""

import json
import re
import shutil

import numpy as np
import pytest
from support import ROOT, call, command, latest, needs_procgen, rows, run

SHIPPED = ROOT / "logs" / "reference"
BASELINE = SHIPPED / "starpilot"
BATCH = 64 * 256  # environments x steps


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


def test_the_baseline_is_whole_and_small():
    last = 25_000_000 // BATCH
    for log in ("progress.csv", "progress-test.csv"):
        assert [int(row["misc/nupdates"]) for row in rows(BASELINE / log)] == [*range(1, last + 1)]
    assert latest(BASELINE).update == last
    assert sum(file.stat().st_size for file in BASELINE.rglob("*")) < 15e6


def test_the_readme_has_the_baselines_scores():
    readme = (ROOT / "README.md").read_text()
    for levels, log in (("training", "progress.csv"), ("test", "progress-test.csv")):
        assert f"| {levels} | {score(BASELINE / log):.2f} |" in readme


def test_the_manual_has_the_baselines_evaluation():
    page = (ROOT / "docs" / "fidelity.md").read_text()
    results = json.loads((BASELINE / "evaluations.json").read_text())["results"]
    last = latest(BASELINE).update
    row = "| {} | {mean_return:.2f} | {ci_low:.2f} to {ci_high:.2f} | {win_rate:.0%} |"
    for levels, result in zip(("training", "test"), results, strict=True):
        assert (result["update"], result["episodes"]) == (last, 1000)
        assert row.format(levels, **result) in page


def test_the_manual_names_each_inexact_resume_of_the_baseline():
    page = (ROOT / "docs" / "fidelity.md").read_text()
    launches = json.loads((BASELINE / "config.json").read_text())["launches"]
    named = re.findall(r"^\| (\d+) \([\d.]+M\) \|", page, re.MULTILINE)
    assert named == [str(launch["from_update"]) for launch in launches if launch["inexact"]]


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
    call("evaluate", BASELINE, *flags)
    [result] = json.loads((tmp_path / "out.json").read_text())["results"]
    error = result["std_return"] / np.sqrt(episodes)
    assert abs(result["mean_return"] - score(BASELINE / "progress.csv")) < 4 * error


@needs_procgen
@pytest.mark.slow
@pytest.mark.process
def test_a_copy_of_the_baseline_goes_on_past_the_papers_budget(tmp_path, all_cores):
    folder = shutil.copytree(BASELINE, tmp_path / "starpilot")
    log = folder / "progress.csv"
    before = rows(log)
    budget = ("--global_timesteps", (len(before) + 1) * BATCH)
    result = run(command("train", "--log_dir", folder, "--resume", *budget, ranks=2))
    assert "restart" not in result.stdout + result.stderr
    assert rows(log)[:-1] == before
    checkpoint = latest(folder)
    assert checkpoint.update == len(before) + 1
    assert checkpoint.optimizer["step"] == 3 * 8 * checkpoint.update  # epochs x minibatches
    *earlier, new = [float(row["eprewmean"]) for row in rows(log)[-51:]]
    assert abs(new - np.mean(earlier)) < 4 * np.std(earlier)
