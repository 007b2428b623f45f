"""A sweep whose file, code or folders have changed repeats no work, and mixes no experiments."""

import json
import shutil
import sys
from dataclasses import replace

import pytest
from studies import BATCH, write_run
from support import CARTPOLE, ROOT, call, train

from train_procgen.errors import UsageError
from train_procgen.storage.evaluations import read_evaluations, store_evaluations
from train_procgen.storage.record import Ending, read_record, write_record
from train_procgen.sweeps.file import read_sweep
from train_procgen.sweeps.local import run_here
from train_procgen.sweeps.state import check_run

HEAD = (
    'log_dir = "logs"\ngames = ["maze"]\nseeds = [0]\n'
    f'[settings]\npreset = "easy-200"\ntotal_timesteps = {BATCH}\n'
)
ADDON = "from train_procgen import Addon\n\n\nclass Mine(Addon):\n    size = 1\n"
MINE = f"{HEAD}[methods.A]\naddon = 'edited:Mine'\n"


@pytest.fixture
def sweep(tmp_path, monkeypatch):
    def sweep(text, *flags, code=0):
        (tmp_path / "study.toml").write_text(text)
        return call("sweep", "study.toml", *flags, code=code)

    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "edited.py").write_text(ADDON)
    yield sweep
    sys.modules.pop("edited", None)


def finished(folder, **settings):
    """A run that is done, and whose checkpoints have been deleted."""
    write_run(folder, label="A", **settings)
    record = replace(read_record(folder), finished=1)
    write_record(folder, record)
    scores = [{"update": 1, "levels": "test", "mean_return": 5, "episodes": 1000}]
    store_evaluations(folder, record, scores, {"seed": 0}, "default")
    return folder


def edit(folder, size):
    """Change the add-on between two commands, which in this process must import it again."""
    (folder / "edited.py").write_text(ADDON.replace("1", size))
    sys.modules.pop("edited", None)


def scores_of(folder):
    return [entry["mean_return"] for entry in read_evaluations(folder, read_record(folder))]


@pytest.mark.parametrize("says_so", [True, False], ids=["format 4", "only its scores say so"])
def test_a_finished_run_without_checkpoints_is_done(sweep, tmp_path, says_so):
    folder = finished(tmp_path / "logs/A/maze/seed-0")
    write_record(folder, replace(read_record(folder), finished=1 if says_so else None))
    assert "1 done, 0 to do" in sweep(f"{HEAD}[methods.A]").stdout
    listed = sweep(f"{HEAD}[methods.A]\n[evaluate]\nepisodes = 5", "--dry_run").stdout
    assert "train-procgen evaluate" in listed and "train-procgen train" not in listed
    assert scores_of(folder) == [5]


def test_a_run_that_its_method_ended_is_done(sweep, tmp_path):
    folder = finished(tmp_path / "logs/A/maze/seed-0")
    text = f"{HEAD}[methods.A]\ntotal_timesteps = {9 * BATCH}"
    assert "cannot be extended without a checkpoint" in sweep(text, "--status", code=2).stderr
    write_record(folder, replace(read_record(folder), ending=Ending(1, "Mine", "it is enough")))
    assert "1 done, 0 to do" in sweep(text).stdout
    assert "100%" in sweep(text, "--status").stdout


def test_turning_a_setting_into_a_grid_keeps_the_finished_runs(sweep, tmp_path):
    finished(tmp_path / "logs/A/maze/seed-0")
    grid = f"{HEAD}[methods.A]\nlr = [1e-3, 5e-4]"
    assert "2 waiting" in sweep(grid, "--status").stdout
    grid += "\nwas = 'A'"
    assert "1 done, 1 waiting" in sweep(grid, "--status").stdout
    assert (tmp_path / "logs/A").exists()
    assert "1 done, 0 to do" in sweep(grid, "--only", "*0.0005*").stdout
    moved = tmp_path / "logs/A-lr-0.0005/maze/seed-0"
    assert read_record(moved).spec.config.label == "A, lr 0.0005" and scores_of(moved) == [5]
    assert not (tmp_path / "logs/A").exists()


def test_a_new_name_is_a_new_method_and_leaves_the_old_folder_alone(sweep, tmp_path, monkeypatch):
    monkeypatch.setattr("train_procgen.sweep.run_here", lambda runs, jobs: {})
    folder = finished(tmp_path / "logs/A/maze/seed-0", addon="edited:Mine")
    before, renamed = read_record(folder), MINE.replace("methods.A", "methods.B")
    assert "0 done, 1 to do" in sweep(renamed, code=75).stdout
    edit(tmp_path, "2")
    assert "0 done, 1 to do" in sweep(renamed, "--accept_code_change", code=75).stdout
    assert read_record(folder) == before


def test_was_moves_only_the_same_experiment(sweep, tmp_path):
    finished(tmp_path / "logs/A/maze/seed-0", addon="edited:Mine")
    renamed = MINE.replace("methods.A", "methods.B") + "was = ['Never', 'A']\n"
    assert "lr 0.0005 (now 0.1)" in sweep(f"{renamed}lr = 0.1", code=2).stderr
    assert (
        "1 done, 1 waiting"
        in sweep(f"{renamed}[methods.A]\naddon = 'edited:Mine'", "--status").stdout
    )
    edit(tmp_path, "2")
    assert "has changed" in sweep(renamed, code=2).stderr
    edit(tmp_path, "1")
    for _ in range(2):
        assert "1 done, 0 to do" in sweep(renamed).stdout
    assert read_record(tmp_path / "logs/B/maze/seed-0").spec.config.label == "B"
    assert not (tmp_path / "logs/A").exists()


def test_a_new_name_with_the_same_folder_only_relabels(sweep, tmp_path):
    folder = finished(tmp_path / "logs/A/maze/seed-0")
    changed = HEAD.replace("[0]", "[0, 1]") + '[methods."(A)"]\nlr = 0.1'
    assert "lr 0.0005 (now 0.1)" in sweep(changed, "--only", "*1", code=2).stderr
    assert "1 done, 0 to do" in sweep(f'{HEAD}[methods."(A)"]').stdout
    assert read_record(folder).spec.config.label == "(A)"
    assert "1 done, 0 to do" in sweep(f"{HEAD}[methods.a]\nwas = '(A)'").stdout


@pytest.mark.parametrize("flags", [(), ("--dry_run",)])
def test_a_shrunk_run_is_not_extended(sweep, tmp_path, flags):
    train(tmp_path / "big/A/CartPole-v1/seed-7", 1, "--label", "A", base=CARTPOLE)
    call("shrink", "big", "--output", "logs")
    text = 'log_dir = "logs"\ngames = ["CartPole-v1"]\nseeds = [7]\n[methods.A]\nnum_envs = 2\n'
    text += "nsteps = 16\nnminibatches = 2\nnoptepochs = 1\ntotal_timesteps = 64"
    assert "holds weights only" in sweep(text, *flags, code=2).stderr
    assert not list(tmp_path.glob("logs/**/sweep.*"))


def test_a_further_seed_with_changed_code_is_refused_until_it_is_accepted(sweep, tmp_path):
    folder = finished(tmp_path / "logs/A/maze/seed-0", addon="edited:Mine")
    edit(tmp_path, "2")
    further = MINE.replace("[0]", "[1]")
    message = sweep(further, code=2).stderr
    assert "the code of edited:Mine has changed" in message and "--accept_code_change" in message
    sweep(MINE, "--accept_code_change")
    [change] = read_record(folder).code_changes
    assert "size = 2" in (folder / "code" / change.after / "edited.py").read_text()
    assert "1 waiting" in sweep(further, "--status").stdout


@pytest.mark.parametrize(
    ("seed", "settings", "edit", "words"),
    [(0, {"lr": 0.1}, "1", r"lr 0.1 \(now 0.0005\)"), (1, {}, "2", "edited:Mine has changed")],
    ids=["another sweep began it", "the code was edited"],
)
def test_a_run_is_checked_again_when_its_turn_comes(
    sweep, tmp_path, monkeypatch, seed, settings, edit, words
):
    monkeypatch.setattr("train_procgen.sweeps.local.handle_signals", lambda _: None)
    sweep(MINE, "--dry_run")
    [planned] = map(check_run, read_sweep(tmp_path / "study.toml").runs)
    finished(tmp_path / f"logs/A/maze/seed-{seed}", addon="edited:Mine", seed=seed, **settings)
    (tmp_path / "edited.py").write_text(ADDON.replace("1", edit))
    [outcome] = run_here([planned], 1).values()
    with pytest.raises(UsageError, match=words):
        raise outcome


def test_a_named_evaluation_is_the_only_work_that_it_adds(sweep, tmp_path):
    folder = finished(tmp_path / "logs/A/maze/seed-0")
    shutil.copy(ROOT / "examples" / "sticky_actions.py", tmp_path)
    text = f"{HEAD}[methods.A]\n[evaluate.sticky]\naddon = 'sticky_actions:StickyActions'\n"
    _, command, _ = sweep(f"{text}sticky_probability = 0.5", "--dry_run").stdout.splitlines()
    assert "--name=sticky" in command and "--sticky_probability=0.5" in command
    assert "did you mean sticky_probability" in sweep(f"{text}sticky_probabilty = 1", code=2).stderr
    assert "sticky_probability 2" in sweep(f"{text}sticky_probability = 2", code=2).stderr
    assert json.loads((folder / "evaluations.json").read_text())["replaced"] == []
