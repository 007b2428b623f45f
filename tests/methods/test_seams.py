"""Choosing levels, changing how actions are drawn, ending a run, and probing a loss."""

import re
import shlex

import numpy as np
import pytest
from support import CARTPOLE, ROOT, call, cut_back, latest, needs_procgen, rows, train
from toys import addon

from train_procgen import EnvWrapper, evaluate_policy, probe_loss, run_experiment
from train_procgen.envs.factory import make_env
from train_procgen.envs.vec_env import EpisodeMonitor
from train_procgen.errors import UsageError
from train_procgen.runtime.backend import tf
from train_procgen.settings.environment import EnvConfig
from train_procgen.storage.record import Ending, read_record

POLE = {"env_name": "CartPole-v1", "num_envs": 2, "nsteps": 8, "nminibatches": 1, "seed": 0}


@pytest.mark.parametrize("game", [pytest.param("starpilot", marks=needs_procgen), "CartPole-v1"])
def test_an_environment_stays_on_its_chosen_level_within_the_runs_range(game):
    config = EnvConfig(env_name=game, start_level=10, num_levels=50)
    env = EpisodeMonitor(make_env(config, 2, 0), trains=True)
    other = env.obs[0].copy()
    env.set_level(np.int64(1), np.int64(42))
    np.testing.assert_array_equal(env.obs, [other, make_env(config.on_levels(42, 1), 1, 0).obs[0]])
    for index, seed, words in (
        *((0, seed, "trains on levels 10 to 59") for seed in (9, 60, 10.0)),
        (2, 10, "the index 2"),
    ):
        with pytest.raises(UsageError, match=words):
            env.set_level(index, seed)
    while not env.step(np.zeros(2, int))[1][1]:
        with pytest.raises(UsageError, match="at the start of an episode"):
            env.set_level(1, 10)
    resumed = make_env(config, 2, 1)
    assert resumed.restore_state(env.env.export_state())
    while not resumed.step(np.zeros(2, int))[1][1]:
        assert resumed.level_seeds()[1] == 42
    assert resumed.level_seeds()[1] == 42


class Choosing(EnvWrapper):
    def step(self, actions):
        rewards, dones = self.env.step(actions)
        for index in np.flatnonzero(dones):
            self.set_level(index, 0)
        return rewards, dones


def test_levels_cannot_be_chosen_on_test_workers_or_in_evaluation(tmp_path):
    with pytest.raises(UsageError, match="only for training"):
        EpisodeMonitor(make_env(EnvConfig(env_name="CartPole-v1"), 1, 0)).set_level(0, 0)
    mine = addon(wraps_evaluation=True, wrap_env=lambda self, env, rng: Choosing(env, rng))
    with pytest.raises(UsageError, match="only for training"):
        run_experiment(log_dir=tmp_path, addon=mine, total_timesteps=16, eval_interval=1, **POLE)


@pytest.mark.parametrize("wraps_evaluation", [False, True])
def test_action_logits_reach_evaluation_only_with_wraps_evaluation(tmp_path, wraps_evaluation):
    mine = addon(
        wraps_evaluation=wraps_evaluation,
        action_logits=lambda self, logits: logits + tf.constant([-1e9, 0]),
        after_update=lambda self, rollout: {"lowest": rollout["actions"].min()},
    )
    settings = POLE | {"total_timesteps": 16, "eval_interval": 1, "eval_episodes": 8}
    model = run_experiment(log_dir=tmp_path, addon=mine, **settings)
    [row] = rows(tmp_path / "progress.csv")
    assert (float(row["lowest"]), float(row["loss/policy_entropy"])) == (1, 0)
    # Always pushing one way topples the pole within 11 steps.
    assert (float(row["eval_eplenmean"]) <= 11) == wraps_evaluation
    episodes = evaluate_policy(model, episodes=4, trajectories=True)["episodes"]
    assert all(each["trajectory"]["actions"].all() for each in episodes) == wraps_evaluation


ENDING = """
from train_procgen import Addon

class Enough(Addon):
    updates = 0

    def after_update(self, rollout):
        self.updates += 1
        if self.learner_rank == len(self.gather(None)) - 1 and self.updates == 3:
            self.end_run("it is enough")
"""


@pytest.mark.parametrize("ranks", [None, pytest.param(3, marks=pytest.mark.shared_ranks)])
def test_a_method_ends_its_run_for_good_with_a_checkpoint(tmp_path, ranks):
    (tmp_path / "ending.py").write_text(ENDING)
    flags = ("--addon", "ending:Enough", "--test_worker_interval", 3 if ranks else 0)
    flags += ("--save_interval", 2, "--resume")
    options = {"base": CARTPOLE, "cwd": tmp_path, "ranks": ranks}
    words, whole = "Enough ended the run after update 3: it is enough", tmp_path / "whole"
    assert train(whole, 9, *flags, **options).stdout.count(words) == 1
    assert words in train(whole, 12, *flags, **options).stdout
    # As if the job had been killed between writing the ending and the last checkpoint.
    train(cut := cut_back(whole, 2, tmp_path / "cut"), 9, *flags, **options)
    for folder in (whole, cut):
        assert latest(folder).update == len(rows(folder / "progress.csv")) == 3
        assert read_record(folder).ending == Ending(3, "Enough", "it is enough")


def test_probing_gives_the_terms_and_gradients_by_name():
    mine = addon(loss=lambda self, o, b: {"loss": 3 * o.values, "mean_value": o.values})
    plain = probe_loss(**POLE)
    probe = probe_loss(plain.batch, addon=mine, **POLE)
    assert plain.batch["obs"].shape == (16, 4) and probe.gradients.keys() == probe.weights.keys()
    assert probe.terms["mean_value"] == pytest.approx(plain.batch["values"].mean(), abs=1e-6)
    added = probe.terms["loss"] - plain.terms["loss"]
    assert added == pytest.approx(3 * probe.terms["mean_value"], abs=1e-5)
    assert probe.gradients["vf/b"] - plain.gradients["vf/b"] == pytest.approx([3])
    assert probe.gradients["pi/w"].shape == (64, 2)
    with pytest.raises(ValueError, match="learners are policy, not aux"):
        probe_loss(learner="aux", **POLE)


@needs_procgen
@pytest.mark.long
def test_the_method_that_opens_the_manual_trains_and_passes_its_own_test(tmp_path):
    page = (ROOT / "docs" / "extending.md").read_text()
    method, test = re.findall(r"```python\n(.*?)```", page, re.S)[:2]
    (tmp_path / "calm.py").write_text(method)
    (tmp_path / "test_calm.py").write_text(
        f"import sys\nsys.path.append({str(tmp_path)!r})\n{test}"
    )
    _, *arguments = shlex.split(re.search(r"```sh\n(.*?)```", page, re.S)[1].replace("\\\n", ""))
    result = call(*arguments, cwd=tmp_path)
    assert result.stderr == "" and "Calm: setup, loss, after_update" in result.stdout
    logged = rows(tmp_path / "logs" / "calm" / "progress.csv")
    assert [float(row["calm/weight"]) for row in logged] == [0.05, 0.1]
    assert float(logged[-1]["loss/logit_size"]) > 0
    call(tmp_path / "test_calm.py", cwd=tmp_path)
