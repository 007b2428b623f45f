"""A stored score belongs to its name and protocol, and none is lost."""

import json
import shutil

import pytest
from support import ROOT, call, latest, needs_procgen, rows, train

from train_procgen.storage.evaluations import read_evaluations
from train_procgen.storage.record import read_record

pytestmark = needs_procgen
STICKY = ("--addon", "sticky_actions:StickyActions")


@pytest.fixture(scope="module")
def scored(tmp_path_factory):
    folder = tmp_path_factory.mktemp("scored") / "run"
    train(folder, 1)
    store(folder)
    return folder


@pytest.fixture
def run(scored, tmp_path):
    return shutil.copytree(scored, tmp_path / "run")


def store(folder, *flags, code=0):
    short = ("--episodes", 2, "--max_steps", 3)
    return call("evaluate", folder, *short, "--store", *flags, code=code, cwd=ROOT / "examples")


def entries(folder, name):
    return [e for e in read_evaluations(folder, read_record(folder)) if e["name"] == name]


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (STICKY, "needs a --name"),
        (("--distribution_mode", "hard"), "needs a --name"),
        (("--levels", 5), "needs a --name"),
        (("--episodes", 1), "episodes 2 (now 1)"),
        (("--max_steps", 5), "max_steps 3 (now 5)"),
        (("--deterministic",), "another --name, or pass --replace"),
    ],
)
def test_another_protocol_never_overwrites_a_studys_scores(run, flags, words):
    before = (run / "evaluations.json").read_bytes()
    assert words in store(run, *flags, code=2).stderr
    assert (run / "evaluations.json").read_bytes() == before


def test_named_evaluations_stand_beside_the_default(run):
    default = entries(run, "default")
    store(run, "--name", "sticky", *STICKY, "--sticky_probability", 0.5)
    store(run, "--name", "hard", "--distribution_mode", "hard")
    assert entries(run, "default") == default
    protocol = entries(run, "sticky")[0]["protocol"]
    assert protocol.addon_options == {"sticky_probability": 0.5}
    assert list(protocol.addon_code) == protocol.addons == [STICKY[1]]
    assert entries(run, "hard")[0]["protocol"].game_options == {"distribution_mode": "hard"}


def test_replaced_scores_stay_in_the_file(run):
    before = entries(run, "default")
    store(run, "--episodes", 1, "--replace")
    assert [entry["episodes"] for entry in entries(run, "default")] == [1, 1]
    replaced = json.loads((run / "evaluations.json").read_text())["replaced"]
    assert replaced == [entry | {"protocol": entry["protocol"].as_stored()} for entry in before]


def test_chosen_levels_share_the_episodes(run, tmp_path):
    outputs = ("--csv", tmp_path / "out.csv", "--name", "two")
    store(run, "--levels", 5, 61, "--episodes", 4, *outputs)
    assert sorted(int(row["level"]) for row in rows(tmp_path / "out.csv")) == [5, 5, 61, 61]
    [entry] = entries(run, "two")
    assert list(entry["by_level"]) == ["5", "61"] and entry["held_out"] is False


def test_a_finished_run_without_checkpoints_is_not_trained_again(run):
    before, update = entries(run, "default"), latest(run).update
    shutil.rmtree(run / "checkpoints")
    assert "is complete" in train(run, update, "--resume").stdout
    assert "cannot be extended" in train(run, update + 1, "--resume", code=2).stderr
    assert entries(run, "default") == before and not (run / "checkpoints").exists()
