"""The options beyond the baseline, all at once, through the real commands."""

import json
import re
import shlex

import numpy as np
import pytest
from support import (
    ROOT,
    assert_same_run,
    call,
    cut_back,
    latest,
    needs_procgen,
    rows,
    train,
)

pytestmark = needs_procgen
EVERYTHING = shlex.split(
    "--network impoola --depths 1 2 --width 2 --lstm 4 --frame_stack 2 --dropout 0.1 "
    "--curriculum plr --num_levels 6 --regularizer l2 --regularizer drac --optimizer rmsprop "
    "--lr_schedule linear --cliprange_schedule linear --target_kl 1e-7 --lr 0.05 --noptepochs 3 "
    "--test_worker_interval 3 --save_interval 7 --eval_interval 6 --eval_episodes 2 "
    "--space_to_depth 2"
)


@pytest.fixture(scope="module")
def everything(tmp_path_factory):
    folder = tmp_path_factory.mktemp("everything") / "run"
    assert "eval_train_eprewmean" in train(folder, 12, *EVERYTHING, ranks=3).stdout
    return folder


@pytest.mark.shared_ranks
def test_it_is_all_in_effect(everything):
    stored, log = latest(everything), rows(everything / "progress.csv")
    assert (stored.network.trunk, stored.network.depths) == ("impoola", (2, 4))
    assert stored.weights["layer_0/kernel"].shape == (3, 3, 24, 2)
    steps = [int(row["misc/optimizer_steps"]) for row in log]  # whole, so the learners agreed
    assert sum(steps) == stored.optimizer["step"] and min(steps) < 6 and max(steps) > 1
    assert all(float(row["loss/l2"]) > 0 and float(row["loss/drac"]) > 0 for row in log)
    first, second, tester = stored.progress["ranks"]
    table = first["parts"]["levels"]["state"]
    assert int(log[-1]["plr/scored_levels"]) == np.isfinite(table["scores"]).sum() > 2
    episodes = sum(len(rank["episodes"]["recent"]) for rank in (first, second))
    assert table["started"].max() + 1 == episodes + 4  # one table has both learners' episodes
    assert "plr/scored_levels" not in rows(everything / "progress-test.csv")[0] and tester["env"]


@pytest.mark.shared_ranks
def test_it_resumes_exactly_and_on_other_ranks(tmp_path, everything):
    folder = cut_back(everything, 7, tmp_path / "run")
    resume = ("train", "--resume", "--log_dir", folder)
    assert "not exact" not in call(*resume, ranks=3).stderr
    assert_same_run(folder, everything)

    assert "linear schedule" in call(*resume, "--global_timesteps", 13 * 64).stderr
    before, after = (int(row["plr/scored_levels"]) for row in rows(folder / "progress.csv")[-2:])
    assert after >= before


@pytest.mark.shared_ranks
@pytest.mark.usefixtures("evaluate_as_validation")
def test_the_path_alone_is_enough_to_play_it(tmp_path, everything):
    flags = ("--episodes", 2, "--precision", "float32", "--json", "out.json")
    call("evaluate", everything, "--seed", 7, *flags, cwd=tmp_path)
    seen, unseen = json.loads((tmp_path / "out.json").read_text())["results"]
    last = rows(everything / "progress.csv")[-1]
    assert seen["mean_length"] == float(last["eval_train_eplenmean"])
    assert unseen["mean_length"] == float(last["eval_eplenmean"])

    call("dropout", everything, "--rates", 0, 0.5, "--samples", 2, *flags, cwd=tmp_path)
    off, on, averaged, _, dropped = json.loads((tmp_path / "out.json").read_text())["results"]
    assert off["mean_length"] == on["mean_length"] == averaged["mean_length"]
    assert dropped["value_std"] > 1e-6 > averaged["value_std"]
    assert "3 frames" in call("render", everything, "--max_steps", 3, cwd=tmp_path).stdout


@pytest.mark.long
def test_the_page_on_ones_own_idea(tmp_path):
    page = (ROOT / "docs" / "extending.md").read_text().partition("## A regularizer")[2]
    code, shell = (re.search(rf"```{kind}\n(.*?)```", page, re.S)[1] for kind in ("python", "sh"))
    (tmp_path / "idea.py").write_text(code)
    for line in shell.replace("\\\n", "").splitlines():
        program, *arguments = shlex.split(line)
        assert program == "train-procgen" and call(*arguments, cwd=tmp_path).stderr == ""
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
        assert flag in call(*argv, code=2, cwd=tmp_path).stderr
    assert not (tmp_path / "imported").exists()
