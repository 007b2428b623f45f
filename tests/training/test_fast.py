"""The fast preset with its real network, on two learners and a test worker, with level replay."""

import json
import shlex

import numpy as np
import pytest
from support import assert_same_run, call, cut_back, latest, needs_procgen, rows, train

from train_procgen import load_model
from train_procgen.runtime.backend import load_tensorflow
from train_procgen.settings.presets import FAST

pytestmark = [needs_procgen, pytest.mark.shared_ranks]
FLAGS = shlex.split(
    "--preset easy-200 fast --env_name starpilot --seed 7 --curriculum plr "
    "--test_worker_interval 3 --num_envs 2 --nsteps 32 --global_timesteps 512 --save_interval 2"
)


@pytest.fixture(scope="module")
def fast_run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("fast") / "run"
    call("train", *FLAGS, "--log_dir", folder, ranks=3)
    return folder


def test_its_ingredients_are_in_effect(fast_run):
    stored, log = latest(fast_run), rows(fast_run / "progress.csv")
    assert stored.weights["layer_0/kernel"].shape == (3, 3, 12, 16)
    assert (stored.network.trunk, stored.settings["optimizer"]) == ("impoola", "muon")
    assert stored.optimizer["step"] == 4 * 8  # one epoch of eight minibatches in each update
    rates = [float(row["misc/lr"]) / FAST["lr"] for row in log]
    assert rates == pytest.approx([1, 0.75, 0.5, 0.25])
    assert int(log[-1]["plr/scored_levels"]) > 0
    assert len(rows(fast_run / "progress-test.csv")) == 4


def test_the_same_command_resumes_it_exactly(tmp_path, fast_run):
    folder = cut_back(fast_run, 2, tmp_path / "run")
    assert "not exact" not in call("train", *FLAGS, "--log_dir", folder, "--resume", ranks=3).stderr
    assert_same_run(folder, fast_run)


def test_the_commands_need_only_its_path(tmp_path, fast_run):
    flags = ("--episodes", 2, "--json", "out.json")
    call("evaluate", fast_run, *flags, cwd=tmp_path)
    seen, unseen = json.loads((tmp_path / "out.json").read_text())["results"]
    assert (seen["env_name"], seen["num_levels"], unseen["levels"]) == ("starpilot", 200, "test")
    call("dropout", fast_run, "--rates", 0.5, "--samples", 2, *flags, cwd=tmp_path)
    assert json.loads((tmp_path / "out.json").read_text())["results"][-1]["value_std"] > 0
    assert "3 frames" in call("render", fast_run, "--max_steps", 3, cwd=tmp_path).stdout


def test_its_export_takes_ordinary_frames(tmp_path, fast_run):
    frames = np.random.default_rng(0).integers(256, size=(3, 64, 64, 3), dtype=np.uint8)
    model = load_model(fast_run)
    model.export(tmp_path)
    exported = load_tensorflow().saved_model.load(str(tmp_path))(frames)
    np.testing.assert_allclose(exported["values"], model.value(frames), rtol=0, atol=2e-5)


def test_the_summary_shows_a_default_only_where_it_overrides_the_preset(tmp_path):
    flags = ("--preset", "fast", "--gamma", 0.999, "--ent_coef", 0.01)
    shown = train(tmp_path, 1, *flags).stdout
    assert "gamma 0.999" in shown and "ent_coef" not in shown
