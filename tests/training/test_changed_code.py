"""A run is resumed and evaluated with the code that it was trained with, or the user says so."""

import pytest
from support import CARTPOLE, call, train

from train_procgen import load_model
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
    assert not read_record(run).code_changes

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
