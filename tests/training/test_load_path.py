"""What a new run takes from the weights that it starts from: their task, and their optimizer's."""

import json
import shutil

import pytest
from studies import report_of, write_run
from support import CARTPOLE, STORED_RUN, assert_same_arrays, call, latest, needs_procgen, train

from train_procgen import load_model, run_experiment
from train_procgen.settings.identity import identity
from train_procgen.storage.record import read_record

SIZES = {"num_envs": 2, "nsteps": 16, "nminibatches": 2, "noptepochs": 1, "seed": 7}
TASK = ("env_name", "distribution_mode", "num_levels", "start_level", "use_backgrounds")


@pytest.fixture(scope="module")
def muon_run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs") / "muon"
    train(folder, 2, "--optimizer", "muon", base=CARTPOLE)
    call("shrink", folder, "--output", folder.with_name("shrunk"))
    return folder


@pytest.mark.parametrize("optimizer", ["adam", "torch_adam"])
def test_another_optimizer_starts_afresh_although_its_slots_are_alike(
    muon_run, tmp_path, optimizer
):
    def further(source):
        flags = "--load_path", source, "--optimizer", optimizer
        return train(tmp_path / source.name, 1, *flags, base=CARTPOLE).stdout

    assert f"that of muon, and this run uses {optimizer}" in further(muon_run)
    assert "with a new optimizer state\n" in further(muon_run.with_name("shrunk"))
    assert_same_arrays(latest(tmp_path / "muon").weights, latest(tmp_path / "shrunk").weights)


def test_the_same_optimizer_goes_on(muon_run, tmp_path):
    flags = "--load_path", muon_run, "--optimizer", "muon"
    assert "with its optimizer state" in train(tmp_path / "run", 1, *flags, base=CARTPOLE).stdout
    assert latest(tmp_path / "run").optimizer["step"] == 6


@pytest.mark.parametrize(("optimizer", "steps"), [("muon", 4), ("adam", 0)])
def test_a_model_follows_the_same_rule(muon_run, tmp_path, optimizer, steps):
    load_model(muon_run, optimizer=optimizer).save(tmp_path / "saved")
    saved = latest(tmp_path / "saved")
    assert (saved.optimizer["step"], saved.optimizer_names) == (steps, {"policy": optimizer})


@needs_procgen
@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ({}, ("heist", "easy", 20, 5, False)),
        ({"env_name": "maze", "use_backgrounds": True}, ("maze", "easy", 20, 5, True)),
        ({"preset": "hard-500"}, ("heist", "hard", 500, 5, False)),
    ],
)
def test_the_task_comes_from_the_checkpoint_unless_it_is_given(tmp_path, given, expected):
    small = SIZES | {"global_timesteps": 32}
    task = dict(zip(TASK, ("heist", "easy", 20, 5, False), strict=True))
    run_experiment(log_dir=tmp_path / "first", depths=[2], **task, **small)
    run_experiment(log_dir=tmp_path / "next", load_path=tmp_path / "first", **given, **small)
    settings = read_record(tmp_path / "next").spec.settings
    assert tuple(settings[name] for name in TASK) == expected


def test_weights_that_record_no_game_need_one(small_checkpoint, tmp_path):
    flags = "--load_path", small_checkpoint, "--log_dir", tmp_path / "run"
    assert "does not record one game: give --env_name" in call("train", *flags, code=2).stderr


def test_a_game_that_names_a_module_must_be_named_again(tmp_path):
    (tmp_path / "my_games.py").write_text("")
    game = "--env_name", "my_games:CartPole-v1"
    train(tmp_path / "first", 1, *game, base=CARTPOLE, cwd=tmp_path)
    (tmp_path / "my_games.py").write_text("raise SystemExit(99)")
    refused = call("train", "--load_path", "first", code=2, cwd=tmp_path)
    assert "pass --env_name again" in refused.stderr


def test_a_chain_of_format_5_keeps_its_group_and_gets_a_short_heading(tmp_path):
    old = shutil.copytree(STORED_RUN.with_name("run-format-5-chain"), tmp_path / "runs" / "old")
    same = SIZES | {"network": "stored_code:trunk", "global_timesteps": 32}
    first = tmp_path / "runs" / "first"
    run_experiment(log_dir=first, env_name="CartPole-v1", num_levels=20, lr=1e-3, **same)
    run_experiment(log_dir=tmp_path / "second", load_path=first, **same)
    same |= {"optimizer": "muon", "global_timesteps": 64}
    run_experiment(log_dir=tmp_path / "new", load_path=tmp_path / "second", **same)
    ours, theirs = (identity(read_record(run).spec).setup for run in (tmp_path / "new", old))
    [digest], [former] = ours.code.values(), theirs.code.values()
    assert json.loads(ours.key) == json.loads(theirs.key.replace(former, digest))
    assert theirs.start.setup.start.setup.settings["lr"] == 1e-3
    assert latest(old).optimizer_names == {"policy": "muon"}

    write_run(tmp_path / "runs" / "plain", env_name="CartPole-v1", distribution_mode="hard")
    heading, _ = report_of(tmp_path, "runs").runs
    assert heading.endswith(", started from the same game at update 1") and "lr" not in heading
