"""Shrunk runs: small, whole in all but resuming, and never made at the cost of the original."""

import json
import shutil

import pytest
from support import (
    CARTPOLE,
    STORED_RUN,
    assert_same_arrays,
    call,
    cut_back,
    latest,
    needs_procgen,
    train,
)

from train_procgen import load_model, run_experiment
from train_procgen.storage import shrinking
from train_procgen.storage.lookup import find_checkpoints

pytestmark = needs_procgen
PLAY = ("--episodes", 2, "--max_steps", 30)


def contents(folder):
    return {str(p.relative_to(folder)): p.read_bytes() for p in folder.rglob("*") if p.is_file()}


def scores(tmp_path, *arguments):
    call("evaluate", *arguments, "--json", tmp_path / "scores.json")
    results = json.loads((tmp_path / "scores.json").read_text())["results"]
    return [{k: v for k, v in each.items() if k not in ("run", "checkpoint")} for each in results]


@pytest.fixture(scope="module")
def twins(tmp_path_factory):
    """A finished run, and its shrunk copy."""
    whole, small = (tmp_path_factory.mktemp("runs") / name for name in ("whole", "small"))
    train(whole, 2, "--save_interval", 1, "--space_to_depth", 2, "--dropout", 0.1)
    call("evaluate", whole, *PLAY, "--store")
    (whole / "notes.txt").write_text("mine")
    before = contents(whole)
    assert "copied 1 run(s)" in call("shrink", whole, "--output", small).stdout
    assert contents(whole) == before
    return whole, small


def test_the_copy_has_the_same_files_and_little_more_than_the_last_weights(twins):
    whole, small = map(contents, twins)
    weights = small.pop("checkpoints/000002.safetensors")
    assert small.keys() == {"config.json", "progress.csv", "evaluations.json", "notes.txt"}
    assert small.items() <= whole.items()
    assert len(weights) < sum(w.nbytes for w in latest(twins[0]).weights.values()) + 8000
    assert_same_arrays(*(latest(folder).weights for folder in twins))


def test_every_command_takes_the_copy_and_knows_its_game_and_levels(twins, tmp_path):
    whole, small = twins[0], shutil.copytree(twins[1], tmp_path / "small")
    found = scores(tmp_path, small, *PLAY)
    assert found == scores(tmp_path, whole, *PLAY)
    assert [(e["env_name"], e["levels"]) for e in found] == [
        ("starpilot", "train"),
        ("starpilot", "test"),
    ]
    assert "disagrees" not in call("evaluate", small, *PLAY, "--store", "--name", "again").stderr
    assert "from stored evaluations" in call("graph", small, cwd=tmp_path).stdout
    call("dropout", small, *PLAY, "--samples", 2)
    call("render", small, "--max_steps", 3, "--output", tmp_path / "agent.gif")
    assert (tmp_path / "agent.gif").stat().st_size
    for model in (load_model(small), run_experiment(log_dir=small, resume=True)):
        assert_same_arrays(model.get_weights(), latest(whole).weights)


def test_the_copy_starts_a_new_run_but_cannot_be_extended(twins, tmp_path):
    _, small = twins
    before = contents(small)
    longer = ("--resume", "--log_dir", shutil.copytree(small, tmp_path / "small"))
    assert "weights only" in call("train", *longer, "--timesteps_per_proc", 96, code=2).stderr
    train(tmp_path / "next", 1, "--load_path", small, "--start_level", 200)
    after = latest(tmp_path / "next")
    assert [entry["start_level"] for entry in after.trained_on] == [0, 200]
    assert after.settings["origin"]["started_from"].items() >= {
        ("game", "starpilot"),
        ("update", 2),
    }
    assert after.optimizer["step"] == 2 and contents(small) == before


def test_a_folder_of_runs_of_every_format_keeps_its_layout_and_its_best_weights(tmp_path):
    stored = STORED_RUN.parent.glob("run-format-*")
    runs = [shutil.copytree(run, tmp_path / "study" / "a" / run.name) for run in stored]
    train(best := tmp_path / "study" / "best", 3, "--eval_interval", 1, "--lr", 0, base=CARTPOLE)
    shutil.rmtree(shutil.copytree(best, tmp_path / "study" / "scores-only") / "checkpoints")
    call("shrink", "study", "--output", "deep/small", cwd=tmp_path)
    small = tmp_path / "deep" / "small"
    for run in runs:
        ours, theirs = latest(small / "a" / run.name), latest(run)
        assert_same_arrays(ours.weights, theirs.weights)
        assert (ours.spec(), ours.best) == (theirs.spec(), theirs.best)
    [(path, _)] = find_checkpoints(small / "best", "best")
    assert contents(path.parent).keys() == {"000001.safetensors", "000003.safetensors"}
    assert contents(small / "scores-only").keys() == {"config.json", "progress.csv"}


def test_a_stored_run_of_format_5_gives_the_scores_that_it_stored(tmp_path):
    stored = STORED_RUN.with_name("run-format-5")
    expected = json.loads((stored / "evaluations.json").read_text())["results"]
    found = scores(tmp_path, stored, "--episodes", 2)
    for name in ("levels", "mean_return", "mean_length"):
        assert [entry[name] for entry in found] == [entry[name] for entry in expected]


def test_all_that_is_not_the_runs_own_is_copied(twins, tmp_path):
    run = shutil.copytree(twins[0], tmp_path / "study" / "run")
    own = ["checkpoints/figure3.safetensors", "checkpoints/7.safetensors", ".git/HEAD", ".notes"]
    own += ["tensorboard/notes.txt", "../other/config.json", "../tensorboard/a", "../../far/a"]
    own[:0] = ["set-aside-notes/a", "wandb/mine", "tensorboard/train/events.out.tfevents.1.pc.v2"]
    own[:0] = ["../other/progress.csv"]
    for name in own:
        (run / name).parent.mkdir(exist_ok=True)
        (run / name).write_text("mine")
    (run.parent / "best").symlink_to("run")
    (run.parent / "linked").symlink_to(tmp_path / "far")
    (run / "checkpoints/first").symlink_to("000001.safetensors")
    call("shrink", "study", "--output", "deep/small", cwd=tmp_path)
    first = (run / "checkpoints/first").read_bytes()
    for folder in ("study", "far"):
        shutil.rmtree(tmp_path / folder)
    small = tmp_path / "deep" / "small"
    assert {(small / "run" / name).read_text() for name in [*own[:-1], "../linked/a"]} == {"mine"}
    assert (small / "run/checkpoints/first").read_bytes() == first
    assert latest(small / "best").update == 2 and not latest(small / "run").can_resume


@pytest.mark.parametrize("output", ["study/small", "study/run/deep/small", "link/small"])
def test_a_copy_inside_the_original_is_refused(twins, tmp_path, output):
    shutil.copytree(twins[0], tmp_path / "study" / "run")
    (tmp_path / "link").symlink_to("study")
    assert "is inside" in call("shrink", "study", "--output", output, cwd=tmp_path, code=2).stderr


def unfinish(run):
    record = json.loads((run / "config.json").read_text())
    (run / "config.json").write_text(json.dumps(record | {"finished": None}))
    for name in ("evaluations.json", "checkpoints/000002.safetensors"):
        (run / name).unlink()


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (unfinish, "saved only 1 of its 2 updates"),
        (lambda run: (run / "checkpoints/000002.safetensors").write_text("?"), "damaged"),
        (lambda run: (run / "checkpoints/000002.safetensors").unlink(), "000002.safetensors"),
        (lambda run: (run / "config.json").write_text("{"), "config.json"),
        (lambda run: (run / "link").symlink_to("nowhere"), "not a readable file"),
    ],
)
def test_one_bad_run_refuses_the_whole_copy(twins, tmp_path, spoil, words):
    cut_back(twins[0], 2, tmp_path / "study" / "a")
    spoil(cut_back(twins[0], 2, tmp_path / "study" / "b"))
    assert words in call("shrink", "study", "--output", "small", cwd=tmp_path, code=2).stderr
    assert list(tmp_path.iterdir()) == [tmp_path / "study"]


def test_bad_paths_are_refused(twins, tmp_path):
    whole, small = twins
    for arguments, words in [
        ((whole,), "--output"),
        ((whole, small, "--output", "new"), "give one"),
        ((whole, "--output", small), "exists already"),
        ((whole, "--output", whole / "tensorboard" / "new"), "belongs to a run"),
        ((whole / "config.json", "--output", "new"), "is not a folder"),
        ((tmp_path, "--output", small.with_name("new")), "holds no run"),
    ]:
        assert words in call("shrink", *arguments, cwd=tmp_path, code=2).stderr
    assert not any(tmp_path.iterdir())


def test_a_full_disk_leaves_no_half_of_a_copy(twins, tmp_path, monkeypatch):
    def full(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(shrinking, "write_checkpoint", full)
    shown = call("shrink", twins[0], "--output", "small", cwd=tmp_path, code=1)
    assert "cannot write small: No space" in shown.stderr and not any(tmp_path.iterdir())
