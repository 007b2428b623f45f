"""The LSTM and frame stacking: against their definitions, and on a task that needs memory."""

import numpy as np
import pytest
from reference import relative_error
from scipy.special import expit
from support import needs_procgen
from toys import CueGame, make_agent, make_trainer, model_around

from train_procgen import Model, Runner, learn, load_model
from train_procgen.core.actor_memory import ActorMemory
from train_procgen.envs.factory import adapt
from train_procgen.envs.procgen import make_procgen
from train_procgen.evaluation.actors import Actor
from train_procgen.evaluation.levels import LevelSet, plan_episodes
from train_procgen.networks.lstm import run_lstm
from train_procgen.networks.spec import NetworkSpec
from train_procgen.runtime.backend import tf
from train_procgen.settings.environment import EnvConfig

RECURRENT = NetworkSpec("mlp", (1, 1, 2), 2, latent=4, lstm=3)


def test_a_stack_has_the_newest_last_and_zeros_from_before_the_episode():
    memory = ActorMemory(np.array([[1, 2], [3, 4]]), 3, None)
    assert memory.obs.tolist() == [[0, 0, 0, 0, 1, 2], [0, 0, 0, 0, 3, 4]]
    memory.observe(np.array([[5, 6], [7, 8]]), np.array([False, True]))
    assert memory.obs.tolist() == [[0, 0, 1, 2, 5, 6], [0, 0, 0, 0, 7, 8]]


def test_the_lstm_is_baselines():
    rng, policy = np.random.default_rng(0), make_agent(spec=RECURRENT).worker.network
    weights = policy.get_weights()
    np.testing.assert_allclose(weights["lstm/wh"] @ weights["lstm/wh"].T, np.eye(3), atol=1e-6)
    assert not weights["lstm/b"].any()
    x, first = rng.normal(size=(2, 5, 4)).astype("f4"), rng.normal(size=(2, 6)).astype("f4")
    masks, state, expected = np.array([[0, 0, 1, 0, 0], [1, 0, 0, 0, 1]], "f4"), first, []
    for t in range(5):
        cell, hidden = np.split(state * (1 - masks[:, t, None]), 2, axis=1)
        i, f, o, u = np.split(x[:, t] @ weights["lstm/wx"] + hidden @ weights["lstm/wh"], 4, axis=1)
        cell = expit(f) * cell + expit(i) * np.tanh(u)
        expected.append(state := np.hstack([cell, expit(o) * np.tanh(cell)]))
    found = run_lstm(policy.variables, *map(tf.constant, (x.reshape(10, 4), first, masks.ravel())))
    np.testing.assert_allclose(found, np.stack(expected, 1).reshape(10, 6), atol=1e-6)


@pytest.mark.xla
def test_microbatches_keep_sequences_whole_on_every_path():
    runner = Runner(
        env=CueGame(6, delay=2),
        model=model_around(make_agent(spec=RECURRENT)),
        **{"nsteps": 4, "gamma": 0.9, "lam": 0.9},
    )
    runner.run()
    frames, returns, masks, actions, values, neglogps, states, _ = runner.run()
    batch = {"obs": frames, "returns": returns, "masks": masks, "actions": actions}
    batch |= {"values": values, "neglogps": neglogps, "states": states, "cliprange": 1e-5}
    batch["ent_coef"] = 0.01

    def gradient(path, size):
        learner = make_agent(path, spec=RECURRENT, microbatch_size=size).algorithm.learner
        return np.asarray(learner.gradient(batch | {"advantages": returns - values}))

    whole = gradient("direct", 24)
    assert states.any() and whole[-1] == 0  # every ratio is 1
    for path, size in (("direct", 3), ("direct", 9), ("xla", None)):
        assert relative_error(gradient(path, size), whole) < 1e-5


@pytest.mark.parametrize("path", ["direct", "xla"])
def test_the_trainer_replays_each_sequence_from_its_own_state(path):
    flags = {"num_envs": 6, "nsteps": 4, "nminibatches": 3, "lr": 0, "cliprange": 1e-6, "lstm": 3}
    trainer = make_trainer(path, flags, adapt(CueGame(6, delay=2)), spec=RECURRENT)
    head = trainer.agent.worker.network.variables["pi/w"]
    head.assign(100 * head)
    assert all(trainer.run_update()["loss/approxkl"] < 1e-12 for _ in range(3))


def earned(model, delay):
    game = CueGame(500, seed=9, delay=delay)
    episodes = Runner(env=game, model=model, nsteps=2 * (delay + 1), gamma=1, lam=1).run()[-1]
    return np.mean([episode["r"] for episode in episodes])


@pytest.mark.parametrize(
    ("memory", "delay", "solves"),
    [({"lstm": 8}, 3, True), ({"frame_stack": 3}, 2, True), ({"frame_stack": 2}, 2, False)],
)
@pytest.mark.learning
def test_memory_solves_what_no_memoryless_policy_can(tmp_path, memory, delay, solves):
    options = {"nsteps": 12, "nminibatches": 2, "lr": 0.005, "gamma": 0.9, "seed": 0}
    game = CueGame(32, delay=delay)
    learn(network="mlp", env=game, total_timesteps=384 * 30, log_dir=tmp_path, **options, **memory)
    mean = earned(load_model(tmp_path, seed=0), delay)
    assert mean > 0.9 if solves else abs(mean - 0.5) < 0.06


def test_a_recurrent_model_by_hand():
    game = CueGame(4)
    model = Model(
        network="mlp", ob_space=game.ob_space, ac_space=game.ac_space, lstm=3, nbatch_act=4
    )
    frames = game.observe()[1]
    _, values, states, _ = model.step(frames, S=model.initial_state)
    assert states.shape == model.initial_state.shape == (4, 6)
    forgot = model.value(frames, S=states, M=[True, False, True, False])
    assert (np.abs(forgot - values) < 1e-6).tolist() == [True, False, True, False]
    *batch, first, _ = Runner(env=game, model=model, nsteps=5, gamma=1, lam=1).run()
    assert model.train(0, 0.2, *batch, first)[3] < 1e-12
    with pytest.raises(ValueError, match="a row for each whole sequence"):
        model.train(0, 0.2, *batch)
    with pytest.raises(ValueError, match=r"states must have shape \(4, 6\)"):
        model.step(frames, S=states[:2])


@needs_procgen
def test_the_evaluator_remembers_as_training_does():
    agent = make_agent(spec=NetworkSpec(depths=(2, 2), latent=8, lstm=3, frame_stack=2))
    [task] = plan_episodes(LevelSet("chosen", EnvConfig(env_name="starpilot")), 1, 0)
    env = make_procgen(task.single_level(), 1, 0).env
    batch = Runner(env=env, model=model_around(agent), nsteps=6, gamma=1, lam=1).run()
    actor = Actor(agent.worker.policy)
    running = actor.start(task, render=True)  # which gives it a game of its own to step
    for action, value in zip(batch[3][:, None], batch[4], strict=True):
        assert actor.forward([running])[1] == pytest.approx(value, abs=1e-6)
        running.step(action)
