"""What no reference file covers: initialization, minibatches, PPG's phases, and learning."""

import ast
import signal

import numpy as np
import pytest
from support import (
    CARTPOLE,
    ROOT,
    assert_same_run,
    call,
    cut_back,
    latest,
    needs_procgen,
    rows,
    started,
    train,
    training,
)
from toys import SMALL, ColourGame, make_agent, make_trainer, outputs_of

import train_procgen
from train_procgen import learn, load_model
from train_procgen.core.learner import Learner
from train_procgen.errors import Interrupted
from train_procgen.runtime.backend import tf
from train_procgen.runtime.stopping import StopRequest
from train_procgen.storage.lookup import open_checkpoint

PPG = (
    "--algorithm",
    "ppg",
    "--ppg_policy_iterations",
    3,
    "--ppg_aux_epochs",
    2,
    "--ppg_aux_envs",
    2,
)
DAAC = ("--algorithm", "daac", "--daac_value_epochs", 2, "--daac_value_interval", 3)
IDAAC = ("--algorithm", "idaac", *DAAC[2:], "--idaac_hidden_units", 4)


def test_ppg_scales_each_units_initial_weights_to_its_norm():
    weights = make_agent(config={"algorithm": "ppg"}).worker.network.get_weights()
    norms = {"pi/w": 0.1, "vf/w": 0.1, "parts/aux_0/kernel": 0.1}
    for trunk in ("", "value/"):
        convolutions = [1, *[0.6389] * 4] * 3
        norms |= {f"{trunk}layer_{i}/kernel": norm for i, norm in enumerate([*convolutions, 1.4])}
    for name, weight in weights.items():
        found = np.linalg.norm(weight.reshape(-1, weight.shape[-1]), axis=0)
        np.testing.assert_allclose(found, norms.get(name, 0), atol=1e-4, err_msg=name)
    assert not np.array_equal(weights["layer_1/kernel"], weights["value/layer_1/kernel"])


def test_daacs_dense_layers_are_orthogonal():
    weights = make_agent(spec=SMALL, config={"algorithm": "daac"}).worker.network.get_weights()
    dense = dict.fromkeys(("layer_5/kernel", "value/layer_5/kernel"), 2**0.5)
    for name, gain in (dense | {"pi/w": 0.01, "vf/w": 1, "parts/adv_0/kernel": 1}).items():
        values = np.linalg.svd(weights[name], compute_uv=False)
        np.testing.assert_allclose(values, gain, rtol=1e-4, err_msg=name)


@needs_procgen
def test_ppgs_minibatches_buffer_and_old_logits(monkeypatch):
    config = {
        "algorithm": "ppg",
        "ppg_policy_iterations": 2,
        "ppg_aux_epochs": 2,
        "ppg_aux_lr": 0.01,
    }
    config |= {"env_name": "starpilot", "num_envs": 4, "nsteps": 3, "nminibatches": 2}
    trainer, seen, gradient = make_trainer("direct", config, spec=SMALL), [], Learner.gradient
    monkeypatch.setattr(Learner, "gradient", lambda *pair: seen.append(pair[1]) or gradient(*pair))
    collected, run = [], trainer.runner.run
    trainer.runner.run = lambda *checks: collected.append(run(*checks)) or collected[-1]

    def sequences(batches):
        return sorted(part.tobytes() for b in batches for part in b["returns"].reshape(-1, 3))

    assert all("loss/aux_kl" not in trainer.run_update() for _ in range(2))
    assert sequences(seen) == sequences(collected) and len(seen) == 4  # whole environments, once
    buffer = trainer.agent.algorithm.buffer
    assert all(kept["obs"] is own["obs"] for kept, own in zip(buffer, collected, strict=True))
    before = trainer.agent.worker.network.get_weights()
    assert trainer.run_update()["loss/aux_kl"] > 0 and len(buffer) == 1
    aux = seen[4:8]
    assert [len(minibatch["obs"]) for minibatch in aux] == [12] * 4
    assert sequences(aux[:2]) == sequences(aux[2:]) == sequences(collected[:2])
    trainer.agent.worker.network.set_weights(before)
    for minibatch in aux:  # those of the weights at the phase's start, in every epoch
        expected = outputs_of(trainer.agent, minibatch["obs"])[:, :-1]
        np.testing.assert_allclose(minibatch["old_logits"], expected, atol=1e-6)


@needs_procgen
@pytest.mark.long
def test_ppg_stops_anywhere_and_resumes_exactly_without_storing_frames(tmp_path, monkeypatch):
    flags = (*PPG, "--curriculum", "plr", "--num_levels", 3, "--dropout", 0.1, "--addon", "rad:RAD")
    flags += ("--ppg_architecture", "detach", "--frame_stack", 2, "--resume")
    whole, cut = tmp_path / "whole", tmp_path / "cut"
    assert "auxiliary phase 0/6 after update 3" in train(whole, 7, *flags).stdout
    train(cut, 2, *flags)  # the buffer is partly filled
    steps, step = [], Learner.step
    monkeypatch.setattr(Learner, "step", lambda *a, **k: steps.append(0) or step(*a, **k))

    def stop_when(is_due):
        def poll(_):
            if is_due():
                raise Interrupted

        with monkeypatch.context() as patch:
            patch.setattr(StopRequest, "poll", poll)
            assert "not exact" not in train(cut, 7, *flags, code=75).stderr
        return open_checkpoint(cut / "checkpoints" / "mid-phase.safetensors").progress["ranks"][0]

    state = stop_when(lambda: len(steps) == 5)  # within the second epoch
    assert state["parts"]["agent"]["env_state"]["phase"]["step"] == 4
    assert [type(each["entries"]["obs"]) for each in state["buffer"]] == [int] * 3
    assert latest(cut).update == 3 and latest(cut).other_optimizers["aux"]["step"] == 0
    polls = iter(range(99))
    assert not stop_when(lambda: len(steps) == 7 and next(polls) > 5)["buffer"]  # just after it
    train(cut, 7, *flags)
    assert_same_run(cut, whole)
    assert not (cut / "checkpoints" / "mid-phase.safetensors").exists()


@needs_procgen
@pytest.mark.slow
def test_a_signal_in_the_auxiliary_phase_on_three_ranks(tmp_path):
    flags = (*PPG, "--ppg_aux_epochs", 5, "--test_worker_interval", 3, "--resume")
    train(tmp_path / "whole", 4, *flags, ranks=3)
    with started(training(tmp_path / "cut", 4, *flags, ranks=3)) as job:
        next(line for line in job.stdout if line.startswith("auxiliary phase"))
        job.send_signal(signal.SIGTERM)
        job.communicate(timeout=10)
    assert job.returncode == 75 and (tmp_path / "cut/checkpoints/mid-phase.safetensors").exists()
    assert "not exact" not in train(tmp_path / "cut", 4, *flags, ranks=3).stderr
    assert_same_run(tmp_path / "cut", tmp_path / "whole")


@needs_procgen
@pytest.mark.parametrize("method", [PPG, DAAC, IDAAC], ids=["ppg", "daac", "idaac"])
@pytest.mark.parametrize(
    "how",
    [
        pytest.param(
            {"flags": ("--test_worker_interval", 3), "ranks": 3}, marks=pytest.mark.shared_ranks
        ),
        pytest.param({"flags": ("--xla",), "ranks": None}, marks=pytest.mark.slow),
    ],
)
def test_they_combine_and_are_played_from_the_path_alone(tmp_path, method, how):
    flags = (*method, "--network", "impoola", "--depths", 1, "--width", 2, "--curriculum", "plr")
    train(tmp_path / "run", 4, *flags, *how["flags"], "--save_interval", 2, ranks=how["ranks"])
    cut = cut_back(tmp_path / "run", 2, tmp_path / "cut")
    call("train", "--resume", "--log_dir", cut, ranks=how["ranks"])
    assert_same_run(cut, tmp_path / "run")
    for name, words in (("evaluate", "gap"), ("dropout", "averaged"), ("render", "2 frames")):
        assert words in call(name, cut, "--episodes", 1, "--max_steps", 2, cwd=tmp_path).stdout


@pytest.mark.learning
@pytest.mark.parametrize(
    "method",
    [
        {"algorithm": "ppg", "ppg_policy_iterations": 8, "ppg_aux_epochs": 2},
        {"algorithm": "ppg", "ppg_policy_iterations": 8, "ppg_architecture": "detach"},
        {"algorithm": "daac", "daac_value_epochs": 2},
    ],
)
def test_they_learn_a_small_task(tmp_path, method):
    options = {"nsteps": 8, "nminibatches": 4, "lr": 0.01, "seed": 0, "log_interval": 1}
    game = ColourGame(side=1)
    learn(network="mlp", env=game, total_timesteps=128 * 33, log_dir=tmp_path, **options, **method)
    returns = [float(row["eprewmean"]) for row in rows(tmp_path / "progress.csv")]
    assert returns[0] < 0.6 and min(returns[-3:]) > 0.9  # PPG's last follows an auxiliary phase
    with pytest.raises(ValueError, match="another algorithm"):
        load_model(tmp_path).train(0, 0, *[np.zeros(1)] * 6)


def test_a_subclass_of_ppg_adds_a_head_to_the_auxiliary_phase(tmp_path):
    class WithHead(train_procgen.PPG):
        def setup(self):
            self.head = self.add_layer("head", tf.keras.layers.Dense(1), [self.network.latent_size])
            super().setup()

        def aux_loss(self, outputs, batch):
            terms = super().aux_loss(outputs, batch)
            error = tf.square(self.head(outputs.latent)[:, 0] - 1)
            return terms | {"loss": terms["loss"] + error, "head": error}

    options = {"network": "mlp", "nsteps": 4, "total_timesteps": 128, "ppg_policy_iterations": 1}
    options |= {"seed": 0, "log_interval": 1}
    model = learn(env=ColourGame(side=1), algorithm=WithHead, log_dir=tmp_path, **options)
    assert model.get_weights()["parts/head_1/bias"] > 0
    assert float(rows(tmp_path / "progress.csv")[-1]["loss/head"]) > 0


def with_public_imports(source):
    """A built-in method's file as a user would write it, without the imports of annotations."""
    body = []
    for node in ast.parse(source).body:
        if isinstance(node, ast.ImportFrom) and node.module.startswith("train_procgen"):
            for name in (alias.asname or alias.name for alias in node.names):
                public = f"from train_procgen import {name}"
                body.append("import tensorflow as tf" if name == "tf" else public)
        elif not (isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING"):
            body.append(ast.unparse(node))
    return "\n".join(body)


@pytest.mark.parametrize("name", ["ppg", "daac", "idaac"])
def test_they_use_only_what_users_get(tmp_path, name):
    source = (ROOT / "train_procgen" / "methods" / f"{name}.py").read_text()
    nodes = list(ast.walk(ast.parse(source)))
    assert not [n.attr for n in nodes if isinstance(n, ast.Attribute) and n.attr.startswith("_")]
    assert not [n for n in nodes if isinstance(n, ast.Import) and "train_procgen" in ast.unparse(n)]

    (tmp_path / f"my_{name}.py").write_text(with_public_imports(source))
    option = "--ppg_policy_iterations" if name == "ppg" else "--daac_value_epochs"
    for folder, algorithm in (("built-in", name), ("copy", f"my_{name}:{name.upper()}")):
        train(folder, 2, "--algorithm", algorithm, option, 1, base=CARTPOLE, cwd=tmp_path)
    assert_same_run(tmp_path / "built-in", tmp_path / "copy")
