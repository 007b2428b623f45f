"""A run that is stopped, damaged or moved goes on."""

import json
import shutil
import signal
from dataclasses import replace

import numpy as np
import pytest
from support import (
    CARTPOLE,
    STORED_RUN,
    TINY,
    assert_same_run,
    call,
    cut_back,
    events,
    latest,
    needs_procgen,
    python,
    rows,
    run,
    started,
    train,
    training,
    wait_until,
)

from train_procgen import load_model
from train_procgen.runtime.host import has_bfloat16
from train_procgen.storage.evaluations import read_evaluations
from train_procgen.storage.lookup import checkpoint_path
from train_procgen.storage.record import read_record, write_record

pytestmark = needs_procgen


def resume(folder, *flags, ranks=None, code=0):
    return call("train", "--resume", "--log_dir", folder, *flags, ranks=ranks, code=code)


def updates(folder, log="progress.csv"):
    return [int(row["misc/nupdates"]) for row in rows(folder / log)]


# test_together.py resumes dropout, memory, level replay, regularizers and evaluation all at once,
# and test_ppg_daac.py the other algorithms. Alone, they are slow cases here.
METHODS = {
    "baseline": "",
    "a2c with fresh dropout": "--preset a2c --lr_schedule linear --dropout 0.2 "
    "--dropout_masks fresh --target_kl 1e-9 --noptepochs 2",
    "cartpole": "--env_name CartPole-v1 --distribution_mode hard --depths 16 32 32 --normalize_obs",
    "xla": "--xla --network mlp --depths 16 32 32",
}
ALONE = {
    "dropout": "--dropout 0.2 --eval_interval 4 --eval_episodes 1",
    "memory": "--network impoola --lstm 4 --frame_stack 3",
    "level replay": "--curriculum plr --num_levels 2",
    "regularizers": "--regularizer l2 drac",
    "daac": "--algorithm daac --daac_value_epochs 2 --daac_value_interval 3",
    "impala on xla": "--xla",
}


@pytest.mark.parametrize(
    "method", [*METHODS, *(pytest.param(name, marks=pytest.mark.slow) for name in ALONE)]
)
def test_every_method_resumes_exactly(tmp_path, method):
    train(tmp_path / "whole", 12, "--save_interval", 7, *(METHODS | ALONE)[method].split())
    assert resume(cut_back(tmp_path / "whole", 7, tmp_path / "cut")).stderr == ""
    assert_same_run(tmp_path / "cut", tmp_path / "whole")


@pytest.mark.shared_ranks
def test_stopped_and_extended_equals_uninterrupted(tmp_path, full_run, full_flags):
    folder = tmp_path / "run é"
    argv = training(folder, 11, *full_flags, "--resume", ranks=3)
    with started(argv) as job:
        wait_until(lambda: len(rows(folder / "progress.csv")) >= 2, job, pause=0.002)
        job.send_signal(signal.SIGTERM)
        out, _ = job.communicate(timeout=60)
    assert job.returncode == 75 and "--resume" in out
    assert 2 <= latest(folder).update < 11
    again = (folder, 11, *full_flags, "--resume")
    assert "not exact" not in train(*again, ranks=3).stderr
    assert "is complete" in train(*again, ranks=3).stdout

    resume(folder, "--timesteps_per_proc", 12 * 32, "--keep_checkpoints", 1, ranks=3)
    assert_same_run(folder, full_run)
    kept = {int(path.stem) for path in (folder / "checkpoints").iterdir()}
    assert kept == {12, latest(folder).progress["best"]["update"]}


@pytest.mark.shared_ranks
def test_a_damaged_checkpoint_is_passed_over(tmp_path, full_run):
    folder = shutil.copytree(full_run, tmp_path / "run")
    newest = folder / "checkpoints" / "000012.safetensors"
    damaged = bytearray(newest.read_bytes())
    damaged[-20_000] ^= 1  # in a saved game
    newest.write_bytes(damaged)
    with (folder / "progress.csv").open("a") as log:
        log.write("61.5,1.")

    assert "000012.safetensors: it is damaged" in resume(folder, ranks=3).stderr
    assert_same_run(folder, full_run)
    for name in ("train", "test"):
        steps, _ = events(folder / "tensorboard" / name, "eprewmean")
        assert steps == [64 * n for n in range(1, 13)]
    [aside] = folder.glob("set-aside-*/*.safetensors")
    assert aside.read_bytes() == damaged


@pytest.mark.process
@pytest.mark.slow
def test_a_resume_says_if_a_program_had_started_tensorflow_with_other_threads(tmp_path):
    program = (
        "import sys; from train_procgen.train import main; import tensorflow as tf; "
        "tf.constant(1.0); main(sys.argv[1:])"
    )

    def in_the_program(updates):
        flags = ("--resume", "--log_dir", tmp_path, "--total_timesteps", 32 * updates)
        return run(python("-c", program, *flags))

    assert "threads per operation" not in train(tmp_path, 1, base=CARTPOLE).stdout
    assert "per operation change from one to several" in in_the_program(2).stderr
    again = in_the_program(3)
    assert "several threads per operation" in again.stdout and "not exact" not in again.stderr
    last = resume(tmp_path, "--total_timesteps", 32 * 4)
    assert "per operation change from several to one" in last.stderr


@pytest.mark.shared_ranks
def test_other_ranks_keep_the_global_batch_and_budget(tmp_path, full_run):
    folder = shutil.copytree(full_run, tmp_path / "run")
    result = resume(folder, "--global_timesteps", 14 * 64, "--precision", "bfloat16")
    assert "the run had 3 rank(s)" in result.stderr
    assert "precision changes from float32 to bfloat16" in result.stderr
    assert [int(row["misc/global_timesteps"]) for row in rows(folder / "progress.csv")] == [
        64 * n for n in range(1, 15)
    ]

    result = resume(folder, "--global_timesteps", 15 * 64, "--test_worker_interval", 2, ranks=2)
    assert ("bfloat16 to float32" in result.stderr) != has_bfloat16()
    launches = json.loads((folder / "config.json").read_text())["launches"]
    assert [launch["num_envs"] for launch in launches] == [2, 4, 4]
    assert launches[-1]["precision"] == ("bfloat16" if has_bfloat16() else "float32")
    assert updates(folder, "progress-test.csv") == [*range(1, 13), 15]


FORGETFUL = """
import random, gymnasium
from gymnasium.envs.classic_control import CartPoleEnv
from train_procgen import Addon, EnvWrapper

draw = random.SystemRandom().randrange  # a source of numbers that no checkpoint holds

class Drifting(CartPoleEnv):
    def reset(self, *, seed=None, options=None):
        return super().reset(seed=draw(2**31))

gymnasium.register("Drifting-v0", Drifting)

class Flicker(EnvWrapper):
    def observation(self, obs):
        return obs // 2 + draw(100)

class Flickering(Addon):
    def wrap_env(self, env, rng):
        return Flicker(env, rng)
"""


@pytest.mark.filterwarnings("ignore:.*Overriding environment")
@pytest.mark.parametrize(
    ("base", "flags", "cause"),
    [
        (CARTPOLE, "--env_name forgetful:Drifting-v0", "environment"),
        (TINY, "--addon forgetful:Flickering --algorithm ppg", "buffer replay"),
    ],
)
def test_what_a_resume_cannot_repeat_is_recorded_and_its_rows_kept(tmp_path, base, flags, cause):
    (tmp_path / "forgetful.py").write_text(FORGETFUL)
    flags, options = (*flags.split(), "--save_interval", 2, "--resume"), {"cwd": tmp_path}
    train("whole", 3, *flags, base=base, **options)
    cut = cut_back(tmp_path / "whole", 2, tmp_path / "cut")
    assert "not exact" in train(cut, 3, *flags, base=base, **options).stderr
    first, second = json.loads((cut / "config.json").read_text())["launches"]
    assert (first["inexact"], [each["cause"] for each in second["inexact"]]) == ([], [cause])
    [copy] = cut.glob("set-aside-*/progress.csv")
    assert rows(copy) == rows(tmp_path / "whole" / "progress.csv")


@pytest.mark.long
def test_generated_assets_restart_and_no_checkpoint_starts_afresh(tmp_path, small_checkpoint):
    train(tmp_path, 1, "--use_generated_assets", "--load_path", small_checkpoint)
    result = resume(tmp_path, "--timesteps_per_proc", 64)
    assert "use_generated_assets, so episodes restart" in result.stderr
    shutil.rmtree(tmp_path / "checkpoints")
    write_record(tmp_path, replace(read_record(tmp_path), finished=None))  # as after a kill
    assert "starts afresh" in resume(tmp_path).stdout
    [aside] = tmp_path.glob("set-aside-*")
    assert updates(tmp_path) == updates(aside) == [1, 2]


@pytest.mark.shared_ranks
def test_a_stored_run_of_format_1_opens_evaluates_and_resumes(tmp_path):
    folder = shutil.copytree(STORED_RUN, tmp_path / "run")
    checkpoint = latest(folder)
    assert (checkpoint.update, checkpoint.optimizer["step"]) == (4, 8)
    assert (load_model(folder).get_weights()["pi/w"] == checkpoint.weights["pi/w"]).all()

    scores, best = tmp_path / "scores.json", checkpoint.progress["best"]
    flags = ("--episodes", 2, "--seed", 7, "--precision", "float32")
    refused = call("evaluate", folder, "--checkpoint", "best", *flags, code=2)
    assert "was chosen on the episodes of --seed 7" in refused.stderr
    call(
        "evaluate",
        checkpoint_path(folder / "checkpoints", best["update"]),
        *flags,
        "--json",
        scores,
    )
    report = json.loads(scores.read_text())
    unseen = report["results"][1]
    assert "not recorded" in report["gaps"][0]["reason"]  # it began from --load_path
    assert (unseen["update"], unseen["mean_return"]) == (best["update"], best["score"])

    assert "restart" not in resume(folder, "--timesteps_per_proc", 6 * 32, ranks=2).stderr
    assert updates(folder) == updates(folder, "progress-test.csv") == [1, 2, 3, 4, 5, 6]
    kept = [row | {"misc/grad_norm": ""} for row in rows(STORED_RUN / "progress.csv")]
    assert rows(folder / "progress.csv")[:4] == kept


@pytest.mark.shared_ranks
def test_a_stored_run_of_format_2_opens_and_resumes_with_all_its_state(tmp_path):
    stored = STORED_RUN.with_name("run-format-2")
    folder = shutil.copytree(stored, tmp_path / "run")
    network = latest(folder).network
    assert (network.trunk, network.lstm, network.frame_stack) == ("impoola", 2, 2)
    (folder / "checkpoints" / "000008.safetensors").unlink()
    assert "restart" not in resume(folder, ranks=2).stderr
    ours, theirs = latest(folder), latest(stored)
    for name, weight in theirs.weights.items():  # another CPU may round differently
        np.testing.assert_allclose(ours.weights[name], weight, atol=1e-5, err_msg=name)
    table, expected = (c.progress["ranks"][0]["parts"]["levels"]["state"] for c in (ours, theirs))
    assert np.isfinite(expected["scores"]).any()
    np.testing.assert_allclose(table["scores"], expected["scores"], atol=1e-4)


def test_a_stored_run_of_format_3_resumes_from_inside_an_auxiliary_phase(tmp_path):
    stored = STORED_RUN.with_name("run-format-3")
    folder = shutil.copytree(stored, tmp_path / "run")
    (folder / "checkpoints" / "000003.safetensors").unlink()
    shown = resume(folder, "--addon", "sticky_actions:StickyActions")
    assert "auxiliary phase 1/4" in shown.stdout and "restart" not in shown.stderr
    ours, theirs = latest(folder), latest(stored)
    assert ours.other_optimizers["aux"]["step"] == 4 and ours.trained_on == theirs.trained_on
    for name, weight in theirs.weights.items():  # another CPU may round differently
        np.testing.assert_allclose(ours.weights[name], weight, atol=1e-5, err_msg=name)


@pytest.mark.parametrize(
    ("name", "training_mode", "evaluations"),
    [("run-format-3-keras", False, ["default"]), ("run-format-4", True, ["default", "greedy"])],
)
def test_a_stored_run_with_a_keras_trunk_keeps_its_mode_and_its_scores(
    tmp_path, name, training_mode, evaluations
):
    stored = STORED_RUN.with_name(name)
    folder = shutil.copytree(stored, tmp_path / "run")
    assert [e["name"] for e in read_evaluations(folder, read_record(folder))] == evaluations
    (folder / "checkpoints" / "000002.safetensors").unlink()
    assert "restart" not in resume(folder, "--network", "stored_code:trunk").stderr
    ours, theirs = latest(folder), latest(stored)
    assert ours.settings["training_mode"] == training_mode
    for name, weight in theirs.weights.items():  # another CPU may round differently
        np.testing.assert_allclose(ours.weights[name], weight, atol=1e-5, err_msg=name)


def test_a_stored_run_of_format_6_resumes_with_its_wrapper_and_stays_greedy(tmp_path):
    stored, trunk = STORED_RUN.with_name("run-format-6"), ("--network", "stored_code:trunk")
    folder = cut_back(stored, 1, tmp_path / "run")
    assert "restart" not in resume(folder, *trunk, "--algorithm", "stored_method:Greedy").stderr
    ours, theirs = latest(folder), latest(stored)
    assert ours.network.greedy and ours.optimizer_names == {"policy": "muon"}
    for name, weight in theirs.weights.items():  # another CPU may round differently
        np.testing.assert_allclose(ours.weights[name], weight, atol=1e-5, err_msg=name)
    [result] = read_evaluations(stored, read_record(stored))
    shown = call("evaluate", stored, *trunk, "--episodes", 4).stdout
    assert f"{result['mean_return']:.2f}" in shown and "greedily" in shown


@pytest.mark.parametrize(
    ("edit", "words"),
    [
        (('"format_version": 1', '"format_version": 99'), "upgrade"),
        (('"nsteps": 16', '"nsteps": -16'), "--nsteps -16"),
        (('"nsteps": 16', '"nstep": 16'), "did you mean nsteps"),
        (('"nsteps": 16', '"nsteps": 16000000000'), "nsteps 16000000000 (the checkpoint has 16)"),
        (("}", ""), "config.json"),
    ],
)
def test_a_record_that_makes_no_sense_is_refused(tmp_path, edit, words):
    record = shutil.copytree(STORED_RUN, tmp_path / "run") / "config.json"
    record.write_text(record.read_text().replace(*edit))
    assert words in resume(record.parent, code=2).stderr
