"""A run is resumed and evaluated with the code that it was trained with, or the user says so."""

import importlib
import shutil
import sys

import pytest
from support import CARTPOLE, STORED_RUN, call, rows, train

from train_procgen import load_model, run_experiment
from train_procgen.settings.user_code import UserCode
from train_procgen.storage.evaluations import read_evaluations
from train_procgen.storage.record import read_record

TRUNK = """import keras


def trunk():
    return keras.layers.Dense(4, "tanh")
"""
NETWORK = ("--network", "own_trunk:trunk")


@pytest.mark.long
def test_changed_code_is_refused_by_name_until_it_is_accepted(tmp_path, monkeypatch):
    def resume(updates, *flags, code=0):
        flags = (*NETWORK, "--resume", *flags)
        return train(run, updates, *flags, base=CARTPOLE, cwd=tmp_path, code=code)

    def evaluate(*flags, code=0):
        return call("evaluate", run, *NETWORK, "--episodes", 1, *flags, cwd=tmp_path, code=code)

    run, source = tmp_path / "run", tmp_path / "own_trunk.py"
    source.write_text(TRUNK)
    resume(1)
    [copy] = run.glob("code/*/*.py")
    assert (copy.name, copy.read_text()) == ("own_trunk.py", TRUNK)
    copy.write_text("raise SystemExit(99)")  # nothing may import it
    source.write_text(f"# A comment.\n{TRUNK}\n\nclass Another:\n    pass\n")
    resume(2)
    assert not read_record(run).code_changes and "99" in copy.read_text()

    source.write_text(TRUNK.replace("tanh", "softplus"))
    for refused in (resume(3, code=2), evaluate(code=2)):
        assert "the code of own_trunk:trunk has changed" in refused.stderr
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(ValueError, match="own_trunk:trunk has changed"):
        load_model(run, network="own_trunk:trunk")

    evaluate("--accept_code_change", "--store")
    [entry] = read_evaluations(run, read_record(run))
    resume(3, "--accept_code_change")
    [change] = read_record(run).code_changes
    assert (change.name, change.before) == ("own_trunk:trunk", copy.parent.name)
    assert entry["accepted_code"] == {"network": {"own_trunk:trunk": change.after}}
    assert "softplus" in (run / "code" / change.after / "own_trunk.py").read_text()
    evaluate("--checkpoint", "all")  # the run has vouched for its earlier checkpoints too

    source.write_text(TRUNK.replace("tanh", "relu"))
    resume(4, code=2)


def test_a_fingerprint_of_format_5_is_replaced_only_if_the_copy_agrees(tmp_path):
    run = shutil.copytree(STORED_RUN.with_name("run-format-5-chain"), tmp_path / "run")
    flags = "--resume", "--log_dir", run, "--network", "stored_code:trunk"
    before, [copy] = read_record(run).spec.config.code, run.glob("code/*/*.py")
    call("train", *flags)
    call("evaluate", run, *flags[-2:], "--episodes", 1)
    assert read_record(run).spec.config.code == before

    copy.write_text((text := copy.read_text()).replace("0.5", "0.6"))
    assert "has changed" in call("train", *flags, "--global_timesteps", 96, code=2).stderr
    copy.write_text(f"# Another comment.\n{text}")
    call("train", *flags, "--global_timesteps", 96)
    record = read_record(run)
    assert record.spec.config.code == UserCode({"network": flags[-1]}).digests() != before
    assert not record.code_changes and copy.read_text().startswith("# Another")


def test_a_lone_checkpoint_of_format_5_opens_with_a_warning(tmp_path):
    stored = STORED_RUN.with_name("run-format-5-chain") / "checkpoints" / "000002.safetensors"
    flags = shutil.copy(stored, tmp_path), "--network", "stored_code:trunk", "--episodes", 1
    assert "a change would go unnoticed" in call("evaluate", *flags).stderr


IDEA = """from train_procgen import Addon
from versions import VERSION


class Idea(Addon):
    def after_update(self, rollout):
        return {"version": VERSION + 0}
"""


@pytest.mark.parametrize("edited", ["idea", "versions"])
def test_a_file_that_was_edited_after_its_import_is_refused_until_it_is_reloaded(
    tmp_path, monkeypatch, edited
):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    for name, text in (("idea", IDEA), ("versions", "VERSION = 1 + 0")):
        (tmp_path / f"{name}.py").write_text(text)
        monkeypatch.setitem(sys.modules, name, None)  # so that the test leaves no module behind
        del sys.modules[name]
    first = importlib.import_module("idea").Idea
    (path := tmp_path / f"{edited}.py").write_text(path.read_text().replace("+ 0", "+ 1"))
    small = {"env_name": "CartPole-v1", "num_envs": 2, "nsteps": 8, "global_timesteps": 16}
    for addon in ("idea:Idea", first):
        with pytest.raises(ValueError, match="has changed since Python imported it"):
            run_experiment(addon=addon, log_dir=tmp_path / "run", **small)

    importlib.reload(sys.modules["versions"])
    with pytest.raises(ValueError, match="and then idea"):
        run_experiment(addon="idea:Idea", log_dir=tmp_path / "run", **small)
    importlib.reload(sys.modules["idea"])
    with pytest.raises(ValueError, match="has changed since Python imported it"):
        run_experiment(addon=first, log_dir=tmp_path / "run", **small)
    run_experiment(addon="idea:Idea", log_dir=tmp_path / "run", **small)
    assert float(rows(tmp_path / "run" / "progress.csv")[0]["version"]) == 2
    assert "+ 1" in next(tmp_path.glob(f"run/code/*/{edited}.py")).read_text()


def test_a_file_that_the_code_now_finds_is_a_change(tmp_path):
    text = IDEA.replace(
        "from versions import VERSION",
        "try: from versions import VERSION\nexcept ImportError: VERSION = 0",
    )
    (tmp_path / "idea.py").write_text(text)
    flags = "--addon", "idea:Idea", "--resume"
    train(tmp_path / "run", 1, *flags, base=CARTPOLE, cwd=tmp_path)
    (tmp_path / "versions.py").write_text("VERSION = 5")
    importlib.invalidate_caches()
    assert (
        "has changed"
        in train(tmp_path / "run", 2, *flags, base=CARTPOLE, cwd=tmp_path, code=2).stderr
    )
