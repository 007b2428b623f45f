"""What researchers do from Python."""

import json
import re
import threading

import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete
from reference import ONE_RANK, minibatch
from support import (
    IS_PORTED,
    ROOT,
    assert_same_arrays,
    call,
    latest,
    needs_procgen,
    rows,
    users_procgen,
)
from toys import ColourGame, small_network

from train_procgen import Model, Runner, learn, load_model
from train_procgen.train import train_fn

QUICK = {"network": small_network, "nsteps": 8, "lr": 0.02, "precision": "float32"}


def accuracy(model):
    game = ColourGame(300, seed=99)
    game.act(model.step(game.observe()[1]["rgb"])[0])
    return game.observe()[0].mean()


@pytest.mark.learning
def test_impala_learns_a_trivial_task():
    options = {"nsteps": 4, "nminibatches": 2, "lr": 1e-3, "gamma": 0, "precision": "float32"}
    model = learn(network="impala", env=ColourGame(), total_timesteps=64 * 20, seed=0, **options)
    assert accuracy(model) > 0.9


@pytest.mark.learning
def test_a_loop_over_seeds_with_ones_own_network():
    def weights(seed):
        model = learn(env=ColourGame(), total_timesteps=128 * 8, seed=seed, gamma=0, **QUICK)
        assert accuracy(model) > 0.9
        return model.get_weights()

    first, other, again = map(weights, (1, 2, 1))
    assert_same_arrays(first, again)
    assert not np.array_equal(first["pi/w"], other["pi/w"])


def test_ones_own_network_in_bfloat16_leaves_keras_as_it_was():
    import keras

    learn(env=ColourGame(), total_timesteps=128, **QUICK | {"precision": "bfloat16"})
    assert keras.mixed_precision.global_policy().name == "float32"


def test_hooks_schedules_logs_and_checkpoints(tmp_path):
    calls, fractions = [], []
    model = learn(
        env=ColourGame(),
        eval_env=ColourGame(seed=1),
        total_timesteps=4 * 128 + 5.0,
        init_fn=lambda: calls.append("init"),
        update_fn=calls.append,
        cliprange=lambda left: fractions.append(left) or 0.2 * left,
        log_interval=2,
        save_interval=3,
        log_dir=tmp_path,
        **QUICK,
    )
    assert calls == ["init", 1, 2, 3, 4]
    assert fractions[-4:] == [1, 0.75, 0.5, 0.25]
    log = rows(tmp_path / "progress.csv")
    assert [row["misc/nupdates"] for row in log] == ["1", "2", "4"]
    assert float(log[-1]["eval_eplenmean"]) == 1
    assert sorted(path.stem for path in (tmp_path / "checkpoints").iterdir()) == [
        "000003",
        "000004",
    ]
    assert "env_name" not in latest(tmp_path).settings

    with pytest.raises(ValueError, match="pass its function again"):
        load_model(tmp_path)
    loaded = load_model(tmp_path, network=small_network, precision="float32")
    assert_same_arrays(loaded.get_weights(), model.get_weights())
    with pytest.raises(ValueError, match="already holds a run"):
        learn(env=ColourGame(), total_timesteps=128, log_dir=tmp_path, **QUICK)


def test_a_checkpoint_round_trips_with_its_optimizer(tmp_path, seeded_checkpoint):
    model = load_model(seeded_checkpoint, precision="float32")
    model.train(5e-4, 0.2, *minibatch(slice(8)))
    model.save(tmp_path / "new folder" / "modèle")
    twin = load_model(tmp_path / "new folder" / "modèle", precision="float32")
    stats = [each.train(5e-4, 0.2, *minibatch(slice(8))) for each in (model, twin)]
    assert stats[0] == stats[1] and [type(value) for value in stats[0]] == [float] * 5
    assert_same_arrays(model.get_weights(), twin.get_weights())


@needs_procgen
@pytest.mark.parametrize("interface", ["ProcgenEnv", "ProcgenGym3Env"])
def test_a_loop_driven_by_hand(interface):
    gym3 = interface == "ProcgenGym3Env"
    make = pytest.importorskip("procgen").ProcgenGym3Env if gym3 else users_procgen
    env = make(3, "starpilot", rand_seed=0)
    names = ("ob", "ac") if gym3 else ("observation", "action")
    spaces = [getattr(env, f"{'single_' * IS_PORTED}{name}_space") for name in names]
    model = Model(
        network=small_network,
        **dict(zip(("ob_space", "ac_space"), spaces, strict=True)),
        **{"nbatch_act": 3, "nbatch_train": 100, "nsteps": 200, "ent_coef": 0.01, "vf_coef": 0.5},
        max_grad_norm=None,
        precision="float32",
    )
    runner = Runner(env=env, model=model, nsteps=200, gamma=0.999, lam=0.95)
    *batch, states, episodes = runner.run()
    assert (batch[0].shape, batch[0].dtype, states) == ((600, 64, 64, 3), np.uint8, None)
    assert episodes and all(episode.keys() == {"r", "l", "t"} for episode in episodes)
    np.testing.assert_allclose(model.value(batch[0]), batch[4], atol=1e-5)
    stats = np.array([model.train(1e-2, 0.2, *batch) for _ in range(5)])
    assert stats[0, 3] < 1e-10 < stats[-1, 3]
    assert stats[-1, 0] < stats[0, 0]


@pytest.mark.parametrize(
    ("change", "error", "words"),
    [
        ({"emb_size": 256}, TypeError, "emb_size"),
        ({"network": "impalla"}, ValueError, "did you mean impala"),
        ({"network": lambda: 3}, ValueError, "Keras layer"),
        ({"env": "coinrun"}, ValueError, "ProcgenEnv"),
        ({"nminibatches": 3}, ValueError, "must divide"),
        ({"save_interval": 1}, ValueError, "needs log_dir"),
        ({"mpi_rank_weight": 0}, ValueError, "no rank learns"),
        ({"lr": lambda left: left - 2}, ValueError, "lr -1"),
        ({"dropout": 0.1}, ValueError, "is for impala or impoola"),
        ({"emb_size": 256}, ValueError, "no argument emb_size"),
        ({"nstep": 8}, ValueError, "did you mean nsteps"),
        ({"gamma": 2}, ValueError, "^gamma 2 is not allowed"),
        ({"total_timesteps": 5}, ValueError, "^total_timesteps 5 is less than one update"),
        ({"network": lambda x: x}, ValueError, "^network must be a function without arguments"),
        ({"eval_env": ColourGame(side=4)}, ValueError, r"eval_env has .*\(4, 4, 3\)"),
        ({"eval_env": 3}, ValueError, "^eval_env must be"),
        ({"update_fn": lambda: 0}, ValueError, "update_fn must be a function of 1"),
        ({"lr": lambda: 0}, ValueError, "lr must be a function of 1"),
        ({"regularizer": lambda: 0}, ValueError, "must take one argument"),
        ({"mpi_rank_weight": "one"}, ValueError, "mpi_rank_weight"),
        ({"comm": 4}, ValueError, "comm must be"),
    ],
)
def test_bad_arguments_to_learn(change, error, words):
    with pytest.raises(error, match=words):
        learn(**{"env": ColourGame(), "total_timesteps": 128} | QUICK | change)


def test_baselines_policy_argument_names_its_replacement():
    game = ColourGame()
    with pytest.raises(ValueError, match="no argument policy: pass network="):
        Model(policy=small_network, ob_space=game.ob_space, ac_space=game.ac_space)
    with pytest.raises(ValueError, match="ob_space must have a shape"):
        Model(network="mlp", ob_space=3, ac_space=game.ac_space)
    with pytest.raises(ValueError, match="path must be a path"):
        load_model(None)


def test_learn_with_no_steps_returns_the_loaded_model(tmp_path):
    trained = learn(env=ColourGame(), total_timesteps=128, log_dir=tmp_path, **QUICK)
    loaded = learn(env=ColourGame(3), total_timesteps=0, load_path=tmp_path, network=small_network)
    assert_same_arrays(loaded.get_weights(), trained.get_weights())


def test_nan_never_becomes_an_action():
    spaces = {"ob_space": Box(-1, 1, (2,)), "ac_space": Discrete(3)}
    model = Model(network="mlp", **spaces)
    with pytest.raises(ValueError, match="obs holds NaN"):
        model.step([[0, np.nan]])
    with pytest.raises(RuntimeError, match="not finite"):
        model.step([[np.inf, np.inf]])


def test_a_loaded_model_takes_a_seed_and_weights(seeded_checkpoint):
    first, second = (load_model(seeded_checkpoint, seed=3) for _ in range(2))
    np.testing.assert_array_equal(first.step(ONE_RANK["obs"])[0], second.step(ONE_RANK["obs"])[0])
    first.set_weights({name: 0 * weight for name, weight in first.get_weights().items()})
    assert not first.value(ONE_RANK["obs"][:1]).any()
    with pytest.raises(ValueError, match="layer_0/kernel"):
        first.set_weights({})


def test_bad_arguments_to_a_model(seeded_checkpoint):
    model, batch = load_model(seeded_checkpoint), minibatch()
    with pytest.raises(ValueError, match="0 to 255"):
        model.step(ONE_RANK["obs"] / 255)
    with pytest.raises(ValueError, match="batch of"):
        model.value(ONE_RANK["obs"][0])
    with pytest.raises(ValueError, match="actions must"):
        model.train(5e-4, 0.2, *batch[:3], batch[3] + 15, *batch[4:])


def test_a_model_that_is_dropped_takes_its_threads_along():
    import gc

    def streams():
        return {thread for thread in threading.enumerate() if thread.name.startswith("stream")}

    before = streams()
    model = learn(env=ColourGame(), total_timesteps=128, **QUICK)
    own = streams() - before
    del model
    gc.collect()
    for thread in own:
        thread.join(30)
    assert own and not own & streams()


@needs_procgen
@pytest.mark.long
def test_train_fn(tmp_path):
    model = train_fn("maze", 1, "easy", 5, 10, 256, log_dir=tmp_path)
    settings = json.loads((tmp_path / "config.json").read_text())["settings"]
    assert (settings["start_level"], settings["lr"], settings["nsteps"]) == (10, 5e-4, 256)
    assert_same_arrays(model.get_weights(), latest(tmp_path).weights)


@needs_procgen
@pytest.mark.shared_ranks
def test_the_scripts_in_the_manual(tmp_path):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs" / "python.md").read_text(), re.S)
    script = "\n".join(blocks)
    if IS_PORTED:  # as the manual says
        script = script.replace("from procgen import", "from procgen_gym import ProcgenVecEnv as")
        script = re.sub(r"env\.(\w+_space)", r"env.single_\1", script)
    (tmp_path / "script.py").write_text(script)
    call("script.py", cwd=tmp_path, ranks=2)
    folder = tmp_path / "logs" / "ported"
    assert len(rows(folder / "progress.csv")) == len(rows(folder / "progress-test.csv")) == 2
    assert latest(folder).settings["num_levels"] == 200


def test_a_model_names_the_usual_mistakes_with_its_inputs(small_checkpoint, tmp_path, capsys):
    model, frames = load_model(small_checkpoint), np.ones((1, 64, 64, 3), np.uint8)
    for scaled in (0 * frames, 200 * frames, frames / 2, frames / 2):
        model.forward(scaled)
    assert capsys.readouterr().err.count("from 0 to 255") == 1
    for method in (model.step, model.value, model.forward):
        with pytest.raises(ValueError, match=r"pass obs\['rgb'\]"):
            method({"rgb": frames})
    with pytest.raises(ValueError, match="writes a SavedModel"):
        model.export(tmp_path / "x.onnx")
    assert not list(tmp_path.iterdir())
