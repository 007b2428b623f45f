"""PPG, DAAC and IDAAC train with the optimizer that they record."""

import numpy as np
import pytest
from studies import new_run
from support import (
    CARTPOLE,
    STORED_RUN,
    assert_same_run,
    call,
    cut_back,
    latest,
    needs_procgen,
    train,
)

from train_procgen import PPG
from train_procgen.settings.identity import identity
from train_procgen.storage.record import read_record

SHORT = {"ppg": "--ppg_policy_iterations 2 --ppg_aux_epochs 1", "daac": "--daac_value_epochs 1"}


class WithMuon(PPG):
    defaults = PPG.defaults | {"optimizer": "muon", "ppg_architecture": "shared"}


@pytest.mark.parametrize(
    ("algorithm", "optimizer", "added"),
    [("ppg", "torch_adam", 2), ("test_any_optimizer:WithMuon", "muon", 0)],
)
def test_what_is_recorded_trains(tmp_path, algorithm, optimizer, added):
    train(tmp_path, 3, "--algorithm", algorithm, *SHORT["ppg"].split(), base=CARTPOLE)
    saved = latest(tmp_path)
    assert {saved.settings["optimizer"], *saved.optimizer_names.values()} == {optimizer}
    assert saved.other_optimizers["aux"]["step"] == 1
    assert sum(name.startswith("parts/") for name in saved.weights) == added
    assert saved.network.value_network == ("separate" if added else "shared")


@needs_procgen
@pytest.mark.long
@pytest.mark.parametrize("algorithm", ["ppg", "daac", "idaac"])
def test_each_runs_with_the_fast_preset_and_resumes_exactly(tmp_path, algorithm):
    flags = f"--preset easy-200 fast --algorithm {algorithm} {SHORT[algorithm.lstrip('i')]}".split()
    flags += ["--save_interval", 1, "--resume"]
    shown = train(tmp_path / "whole", 3, *flags).stdout
    assert ("has no use for the preset's vf_coef" in shown) == (algorithm != "ppg")
    assert train(cut_back(tmp_path / "whole", 1, tmp_path / "cut"), 3, *flags).stderr == ""
    assert_same_run(tmp_path / "whole", tmp_path / "cut")
    assert set(latest(tmp_path / "cut").optimizer_names.values()) == {"muon"}


def test_a_setting_that_the_user_gave_is_still_refused(tmp_path):
    flags = "--algorithm", "daac", "--preset", "fast", "--vf_coef", 2
    assert "--vf_coef 2.0 is not allowed" in train(tmp_path, 1, *flags, code=2).stderr


def test_a_run_of_format_5_keeps_each_learners_optimizer_and_its_group(tmp_path):
    stored = STORED_RUN.with_name("run-format-5-daac")
    folder = cut_back(stored, 1, tmp_path / "run")
    code = "--network", "stored_code:trunk", "--addon", "stored_addon:Teacher"
    call("train", "--resume", "--log_dir", folder, *code)
    ours, theirs = latest(folder), latest(stored)
    assert ours.optimizer_names == {"policy": "torch_adam", "value": "torch_adam", "own": "adam"}
    for name, weight in theirs.weights.items():  # another CPU may round differently
        np.testing.assert_allclose(ours.weights[name], weight, atol=1e-6, err_msg=name)
    line = " ".join([*CARTPOLE, *code, "--algorithm daac --num_levels 20", SHORT["daac"]])
    assert (
        identity(read_record(stored).spec).setup.settings == identity(new_run(line)).setup.settings
    )
