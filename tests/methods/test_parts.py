"""What a user's algorithm, add-on or Keras trunk gets, and what it is refused."""

import json
import signal
import warnings

import keras
import numpy as np
import pytest
from reference import as_batch, relative_error
from support import (
    CARTPOLE,
    PROGRAMS,
    assert_same_run,
    call,
    cut_back,
    latest,
    needs_procgen,
    rows,
    train,
)
from toys import SMALL, ColourGame, addon, gradient_of, joined, make_agent, make_trainer

from train_procgen import PPO2, Addon, EnvWrapper, evaluate_policy, learn, option, run_experiment
from train_procgen.networks.spec import CUSTOM, NetworkSpec
from train_procgen.runtime.backend import tf
from train_procgen.settings.user_code import ALGORITHMS

QUICK = {"network": "mlp", "nsteps": 4, "total_timesteps": 64, "seed": 0}
MINE = """
import numpy as np
from train_procgen import Addon, EnvWrapper, option

class Grey(EnvWrapper):
    def observation(self, obs):
        return obs[..., :1]

    def step(self, actions):
        rewards, dones = self.env.step(actions)
        return rewards + 100, dones

class Mine(Addon):
    bonus = option(1.0, "100% made up", low=0)
    colour = option("red", "a choice", choices=("red", "blue"))
    wraps_evaluation = True

    def wrap_env(self, env, rng):
        return Grey(env, rng)

    def after_update(self, rollout):
        self.state["total"] = self.state.get("total", np.float32(0)) + self.bonus
        return {"mine/total": self.state["total"], "mine/reward": rollout["rewards"].min()}
"""


@needs_procgen
@pytest.mark.long
def test_options_become_flags_are_stored_and_tell_runs_apart(tmp_path):
    (tmp_path / "mine.py").write_text(MINE)
    mine, here = ("--addon", "mine:Mine"), {"cwd": tmp_path}
    assert "100% made up (default: 1)" in call("train", *mine, "--help", **here).stdout
    train("a", 8, *mine, "--bonus", 2, "--save_interval", 7, **here)
    resume = ("train", "--resume", "--log_dir", cut_back(tmp_path / "a", 7, tmp_path / "cut"))
    for flags, words in (
        ((), "pass --addon again"),
        ((*mine, "--bonus", 3), "--bonus 3.0 (the run has 2.0)"),
        ((*mine, "--bonus", -1), "at least 0"),
        ((*mine, "--colour", "bleu"), "did you mean blue"),
    ):
        assert words in call(*resume, *flags, code=2, **here).stderr
    call(*resume, *mine, **here)
    assert_same_run(tmp_path / "cut", tmp_path / "a")
    last = rows(tmp_path / "a" / "progress.csv")[-1]
    assert (float(last["mine/total"]), float(last["mine/reward"])) == (16, 100)
    assert float(last["eprewmean"]) < 100  # the game's own return
    call("evaluate", "a", *mine, "--episodes", 1, "--json", "out.json", **here)
    assert json.loads((tmp_path / "out.json").read_text())["results"][0]["mean_return"] < 100

    config = tmp_path / "cut" / "config.json"
    config.write_text(config.read_text().replace('"bonus": 2.0', '"bonus": 5.0'))
    (tmp_path / "mine.py").write_text("raise SystemExit('imported')")
    shown = call("graph", "a", "cut", **here).stdout
    assert "bonus 2" in shown and "bonus 5" in shown and "colour" not in shown


@needs_procgen
def test_a_rollout_has_what_a_part_needs():
    seen = []
    spy = addon(
        needs=("next_obs", "level_seeds"), after_update=lambda _, rollout: seen.append(rollout)
    )
    config = {
        "addon": [spy],
        "env_name": "starpilot",
        "num_envs": 2,
        "nsteps": 128,
        "noptepochs": 1,
    }
    trainer = make_trainer("direct", config | {"nminibatches": 1}, spec=SMALL, microbatch_size=128)
    trainer.run_update(), trainer.run_update()
    both = {name: np.concatenate([each[name] for each in seen], axis=1) for name in seen[0]}
    np.testing.assert_array_equal(both["next_obs"][:, :-1], both["obs"][:, 1:])
    assert both["dones"].any() and both["neglogps"].min() > 0
    np.testing.assert_array_equal(np.diff(both["level_seeds"]) != 0, both["dones"][:, :-1])


def with_layer(self):
    self.head = self.add_layer("head", keras.layers.Dense(1), [64])


def keeps_layer(self):
    self.head = keras.layers.Dense(1)


class ClashingOption(Addon):
    lr = option(1.0, "")


class Forgetful(PPO2):
    buffer_size = 0

    def setup(self):
        self.learner = self.add_learner("policy", self.loss, self.network.value_variables)


class Cropped(EnvWrapper):
    def observation(self, obs):
        return obs[..., :1]


class Remembering(EnvWrapper):
    def __init__(self, env, rng, state):
        super().__init__(env, rng)
        self.state = state


def remembering(state):
    return {"addon": addon(wrap_env=lambda self, env, rng: Remembering(env, rng, state))}


STRAY = []


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (
            {"addon": addon(setup=with_layer)},
            "nothing would train the variable parts/head_0/kernel",
        ),
        ({"addon": addon(setup=keeps_layer)}, "nothing would train or save Mine.head"),
        ({"algorithm": Forgetful}, "nothing would train the variable mlp_fc0/b"),
        ({"regularizer": lambda batch: STRAY[0] * batch.values}, "stray:0, which nothing would"),
        ({"addon": ClashingOption}, "the option lr of ClashingOption is taken"),
        ({"addon": Forgetful}, "not a subclass of train_procgen.Addon"),
        ({"addon": addon(needs=("next_frames",))}, "not one of next_obs"),
        ({"addon": addon(unsupported=("lstm",)), "lstm": 2}, "^lstm 2 is not allowed with addon"),
        ({"addon": addon(wrap_env=lambda self, env, rng: None)}, "must return an EnvWrapper"),
        ({"addon": addon(wrap_env=lambda self, env, rng: Cropped(env, rng))}, "wraps_evaluation"),
        ({"addon": addon(rewards=lambda self, rollout: 0)}, r"rewards must be an array of shape"),
        (
            {"addon": addon(transform=lambda self, minibatch, rng: None)},
            "must return the minibatch",
        ),
        ({"addon": addon(loss=lambda self, outputs, batch: outputs.values)}, "a dict of terms"),
        ({"addon": addon(loss=lambda self, o, b: {"approxkl": o.values})}, "named approxkl"),
        ({"addon": addon(after_update=lambda self, rollout: {"eprewmean": 1})}, "use a new name"),
        ({"addon": addon(after_update=lambda self, rollout: {"=1+1": 1})}, "use a new name"),
        ({"addon": addon(after_update=lambda self, rollout: {"x": "high"})}, "one number"),
        (
            {"addon": addon(setup=lambda self: self.state.update(x=[len]))},
            r"Mine.state\['x'\]\[0\]",
        ),
        (remembering({"names": np.array(["a"])}), r"Remembering.state\['names'\] holds a ndarray"),
        ({"addon": addon(loss=lambda self, o, b: {"x": self.current("lr")})}, "traced once"),
        ({"addon": addon(), "bonus": 1}, "no argument bonus"),
        ({"ppg_aux_epochs": 1}, "an option of algorithm ppg"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_part_that_cannot_work_is_refused_by_name(options, words):
    STRAY[:] = [tf.Variable(1.0, name="stray")]
    with pytest.raises(ValueError, match=words):
        learn(env=ColourGame(side=1), **QUICK | options)


def test_an_addons_learner_shares_the_trunk_with_the_policy():
    def setup(self):
        head = self.add_layer("head", keras.layers.Dense(1), [4])
        trunk = {name: v for name, v in self.network.trainable.items() if "layer_" in name}
        self.add_learner("own", lambda o, b: {"loss": head(o.latent)[:, 0]}, trunk | head.trainable)

    policy = make_agent(spec=SMALL, config={"addon": [addon(setup=setup)]}).learners["policy"]
    assert policy.variables.keys() == SMALL.shapes().keys()


def test_two_functions_of_one_name_do_not_replace_each_other(tmp_path):
    options = {
        "network": lambda: keras.Sequential([keras.layers.Flatten(), keras.layers.Dense(5)]),
        "regularizer": lambda batch: 0 * batch.values + 7,
    }
    model = learn(env=ColourGame(side=1), log_dir=tmp_path, **QUICK | options)
    assert model.get_weights()["pi/w"].shape == (5, 3)
    [row] = rows(tmp_path / "progress.csv")
    assert [float(value) for name, value in row.items() if "lambda" in name] == [7]


def test_a_new_entry_in_the_table_of_algorithms_is_a_built_in_one(tmp_path, monkeypatch):
    (tmp_path / "extra.py").write_text(
        "from train_procgen import PPO2, option\n"
        "class Extra(PPO2):\n"
        "    extra_size = option(1, 'an option of its own')\n"
        "    defaults = {'lr': 0.25}\n"
    )
    monkeypatch.setitem(ALGORITHMS, "extra", "extra:Extra")
    options = {"cwd": tmp_path}
    train("run", 1, "--algorithm", "extra", "--extra_size", 3, base=CARTPOLE, **options)
    call("train", "--resume", "--log_dir", "run", "--total_timesteps", 64, **options)
    stored = latest(tmp_path / "run")
    assert (stored.update, stored.settings["lr"]) == (2, 0.25)
    assert stored.settings["part_options"] == {"extra_size": 3}


class Noisy(EnvWrapper):
    """Its frames are random floats, and its dones are integers."""

    def observation(self, obs):
        return obs + self.rng.random(obs.shape, np.float32)

    def step(self, actions):
        rewards, dones = self.env.step(actions)
        return rewards, dones.astype(int)


class EveryUpdate(PPO2):
    """Its extra phase is one step before each rollout, and it stops the run once after one."""

    buffer_size, stops = 1, False

    def extra_phase(self):
        self.state["phases"] = self.state.get("phases", 0) + 1
        self.state["mean"] = float(self.buffer[0]["obs"].mean()) if self.buffer else 0.0
        self.buffer.clear()
        yield 1, 1

    def update(self, rollout):
        assert rollout["dones"].dtype == bool
        if EveryUpdate.stops and self.state["phases"] == 2:
            EveryUpdate.stops = False
            signal.raise_signal(signal.SIGTERM)
        return super().update(rollout) | {
            "phases": self.state["phases"],
            "mean": self.state["mean"],
        }


@needs_procgen
def test_a_random_wrapper_a_buffer_and_an_extra_phase_resume_exactly(tmp_path):
    noise = addon(wrap_env=lambda self, env, rng: Noisy(env, rng))
    settings = {
        "algorithm": EveryUpdate,
        "addon": noise,
        "network": keras_trunk(),
        "seed": 0,
        "resume": True,
    }
    settings |= {"num_envs": 2, "nsteps": 8, "total_timesteps": 64, "save_interval": 1}
    run_experiment(log_dir=tmp_path / "whole", **settings)
    assert (
        type(latest(tmp_path / "whole").progress["ranks"][0]["buffer"][0]["entries"]["obs"]) is int
    )
    run_experiment(log_dir=cut_back(tmp_path / "whole", 2, tmp_path / "cut"), **settings)
    EveryUpdate.stops = True
    with pytest.raises(SystemExit, match="75"):
        run_experiment(log_dir=tmp_path / "stopped", **settings)
    run_experiment(log_dir=tmp_path / "stopped", **settings)
    for name in ("cut", "stopped"):
        assert_same_run(tmp_path / name, tmp_path / "whole")


def changing(name, change, wraps_evaluation=True):
    wrapper = type("Wrapper", (EnvWrapper,), {"observation": lambda self, obs: change(obs)})
    members = {
        "wraps_evaluation": wraps_evaluation,
        "wrap_env": lambda self, env, rng: wrapper(env, rng),
    }
    return type(name, (Addon,), members)


@needs_procgen
def test_evaluation_nests_wrappers_as_training_did_and_refuses_an_idle_one(tmp_path):
    addons = [changing("Black", lambda obs: obs * 0), changing("Lighter", lambda obs: obs + 9)]
    run_experiment(
        log_dir=tmp_path, addon=addons, network="mlp", num_envs=1, nsteps=8, total_timesteps=8
    )
    options = {"episodes": 1, "max_steps": 1, "trajectories": True}
    [episode] = evaluate_policy(tmp_path, addon=addons[::-1], **options)["episodes"]
    assert (episode["trajectory"]["policy_obs"] == 9).all()
    with pytest.raises(ValueError, match="Idle would have no effect"):
        evaluate_policy(tmp_path, addon=[*addons, changing("Idle", abs, False)], **options)


def test_global_random_numbers_in_a_loss_get_a_warning():
    with pytest.warns(UserWarning, match="neither repeat nor resume"):
        learn(
            env=ColourGame(side=1), regularizer=lambda b: tf.random.normal([]) * b.values, **QUICK
        )


def keras_trunk(*middle, **dense):
    def trunk():
        pool = [keras.layers.Rescaling(1 / 255), keras.layers.GlobalAveragePooling2D()]
        return keras.Sequential(
            [*pool, keras.layers.Dense(8, **dense), *(make() for make in middle)]
        )

    return trunk


def keras_agent(trunk, path="direct", threads=1, **config):
    return make_agent(
        path, spec=NetworkSpec(CUSTOM), config={"network": trunk} | config, threads=threads
    )


@pytest.mark.xla
def test_a_trunks_own_losses_act_unless_training_mode_is_off():
    trunk = keras_trunk(kernel_regularizer=keras.regularizers.L2(0.5))
    plain = gradient_of(keras_agent(keras_trunk()), as_batch())[0]
    without = gradient_of(keras_agent(trunk, training_mode=False), as_batch())[0]
    np.testing.assert_array_equal(joined(without), joined(plain))
    by_default = [keras_agent(trunk), keras_agent(trunk, "xla")]
    trunk.training_mode = True
    for agent in (*by_default, keras_agent(trunk, training_mode=False)):
        (gradient, terms), kernel = (
            gradient_of(agent, as_batch()),
            agent.worker.network.get_weights()["trunk_0/kernel"],
        )
        np.testing.assert_allclose(
            gradient["trunk_0/kernel"] - plain["trunk_0/kernel"], kernel.ravel(), atol=1e-5
        )
        assert terms[-1] == pytest.approx(0.5 * np.square(kernel).sum(), rel=1e-5)


def test_keras_dropout_acts_in_training_only_whatever_the_threads():
    trunk = keras_trunk(lambda: keras.layers.Dropout(0.5))
    one, two = (keras_agent(trunk, threads=count) for count in (1, 2))
    first, second = (joined(gradient_of(one, as_batch())[0]) for _ in range(2))
    assert relative_error(first, second) > 0.01  # new masks for each minibatch
    np.testing.assert_array_equal(joined(gradient_of(two, as_batch())[0]), first)
    obs = {"obs": as_batch()["obs"]}
    np.testing.assert_array_equal(
        one.worker.policy.forward(obs)[1], keras_agent(keras_trunk()).worker.policy.forward(obs)[1]
    )


@needs_procgen
def test_a_trunk_in_training_mode_resumes_exactly(tmp_path):
    trunk = keras_trunk(lambda: keras.layers.GaussianNoise(1), keras.layers.BatchNormalization)
    settings = {"network": trunk, "num_envs": 2, "nsteps": 8, "seed": 0}
    settings |= {"nminibatches": 2, "total_timesteps": 48, "save_interval": 1, "resume": True}
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        run_experiment(log_dir=tmp_path / "whole", **settings)
        run_experiment(log_dir=cut_back(tmp_path / "whole", 1, tmp_path / "cut"), **settings)
    assert_same_run(tmp_path / "cut", tmp_path / "whole")


NEEDY = """
from train_procgen import PPO2

class Needy(PPO2):
    needs = ("level_seeds", "next_obs")

    def test_metrics(self, rollout):
        return {"levels": rollout["level_seeds"].min(), "next": rollout["next_obs"].size}
"""


@needs_procgen
@pytest.mark.shared_ranks
def test_a_test_worker_has_what_the_algorithm_needs(tmp_path):
    (tmp_path / "needy.py").write_text(NEEDY)
    train(
        "run", 1, "--algorithm", "needy:Needy", "--test_worker_interval", 2, cwd=tmp_path, ranks=2
    )
    [row] = rows(tmp_path / "run" / "progress-test.csv")
    assert float(row["levels"]) > 200 and int(row["next"]) == 32 * 64 * 64 * 3


@pytest.mark.shared_ranks
def test_statistics_and_a_parts_networks_are_averaged_over_the_learners():
    first, second = json.loads(call(PROGRAMS / "averaging.py", ranks=2).stdout)
    assert first == second
    assert first["trunk_2/moving_mean"] == pytest.approx([0.5 * (10 + 30) / 2])
    assert first["parts/own_0/bias"] == pytest.approx([0.1], abs=1e-4)  # alone, rank 0's would fall
