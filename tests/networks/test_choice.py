"""Which kernel and precision a run gets, and what it says and records of them."""

import json

import pytest
from support import assert_same_run, call, cut_back, needs_procgen, train
from toys import needs_kernel

from train_procgen.networks import compute
from train_procgen.networks.kernel.library import usable_builds
from train_procgen.networks.spec import CUSTOM, NetworkSpec
from train_procgen.runtime import host
from train_procgen.runtime.ranks import Ranks
from train_procgen.runtime.workers import WorkerGroup
from train_procgen.settings.training import ComputeConfig

pytestmark = [needs_kernel, needs_procgen]


@pytest.mark.parametrize(
    ("flags", "spec", "expected"),
    [
        ({}, {}, ("native", "float32")),
        (
            {},
            {"trunk": "impoola", "depths": (32, 64), "frame_stack": 4, "lstm": 2},
            ("native", "float32"),
        ),
        ({"kernel": "tensorflow"}, {}, ("tensorflow", "float32")),
        ({"precision": "bfloat16"}, {}, ("tensorflow", "bfloat16")),
        ({}, {"depths": (24,)}, ("tensorflow", "float32")),
        ({}, {"obs_shape": (84, 84, 4)}, ("tensorflow", "float32")),
        ({}, {"space_to_depth": 2}, ("native", "float32")),
        ({}, {"space_to_depth": 4}, ("tensorflow", "float32")),
        ({}, {"trunk": CUSTOM}, ("native", "float32")),  # until the trunk is built
        ({"precision": "bfloat16"}, {"trunk": "mlp"}, ("tensorflow", "float32")),
    ],
)
def test_on_a_cpu_with_bfloat16(monkeypatch, flags, spec, expected):
    monkeypatch.setattr(host, "has_bfloat16", lambda: True)
    config = ComputeConfig(device="cpu", **flags)
    chosen = compute.choose_compute(config, WorkerGroup(Ranks.alone()), NetworkSpec(**spec))
    assert (chosen.kernel, chosen.precision) == expected


@pytest.mark.long
def test_a_run_resumes_exactly_on_any_threads_and_says_if_its_kernel_changes(tmp_path, monkeypatch):
    flags = ("--depths", 16, 16, "--dropout", 0.1, "--save_interval", 2, "--microbatch_size", 5)
    shown = train(tmp_path / "whole", 3, *flags).stdout
    assert f"kernel        native, {usable_builds()[0]}" in shown and "slower" not in shown
    [launch] = json.loads((tmp_path / "whole" / "config.json").read_text())["launches"]
    assert (launch["kernel"], launch["instructions"]) == ("native", usable_builds()[0])

    resume = ("train", "--resume", "--log_dir")
    monkeypatch.setattr("joblib.cpu_count", lambda: 2)
    assert call(*resume, cut_back(tmp_path / "whole", 2, tmp_path / "cut")).stderr == ""
    assert_same_run(tmp_path / "cut", tmp_path / "whole")
    other = call(
        *resume, cut_back(tmp_path / "whole", 2, tmp_path / "other"), "--kernel", "tensorflow"
    )
    assert "kernel changes from native to tensorflow" in other.stderr


def test_without_a_compiler_a_run_says_why_it_is_slower(tmp_path, monkeypatch):
    monkeypatch.setattr(compute, "usable_builds", list)
    [line] = [
        line
        for line in train(tmp_path / "a", 1, "--depths", 16, 16).stdout.splitlines()
        if "slower" in line
    ]
    assert "C compiler" in line
    refusal = train(tmp_path / "b", 1, "--depths", 16, 16, "--kernel", "native", code=2)
    assert "not compiled" in refusal.stderr
