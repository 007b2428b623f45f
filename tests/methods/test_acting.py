"""A method decides how it acts: wrappers' logits, an algorithm's wrapper, and greedy agents."""

import shutil

import numpy as np
import pytest
from scipy.special import log_softmax
from studies import report_of
from support import CARTPOLE, ROOT, assert_same_run, call, cut_back, needs_procgen, rows, train
from toys import ColourGame, addon, make_trainer

from train_procgen import PPO2, Addon, EnvWrapper, evaluate_policy, load_model, run_experiment
from train_procgen.core.batch import flatten
from train_procgen.envs.factory import adapt
from train_procgen.errors import RunError, UsageError
from train_procgen.networks.spec import NetworkSpec
from train_procgen.runtime.backend import tf

SMALL = {"network": "mlp", "num_envs": 16, "nsteps": 4, "nminibatches": 1, "noptepochs": 1}
POLE = {"env_name": "CartPole-v1", "num_envs": 2, "nsteps": 16, "nminibatches": 2, "seed": 0}


class Tilt(EnvWrapper):
    """Draws a new shift for each step, and changes its argument."""

    def logits(self, logits):
        self.shift = self.rng.normal(size=logits.shape) * 3
        logits += self.shift
        return logits

    def step(self, actions):  # so the frames depend on what `logits` did
        return self.env.step((actions + int(self.shift[0, 0] > 0)) % 2)


class Tilted(Addon):
    def wrap_env(self, env, rng):
        return Tilt(env, rng)


class Exploring(PPO2):
    needs, greedy = ("logits",), True

    def wrap_env(self, env, rng):
        return Tilt(env, rng)


def always(action):
    wrapper = type(
        "Always", (EnvWrapper,), {"logits": lambda _, x: x + 99 * np.eye(x.shape[1])[action]}
    )
    return lambda self, env, rng: wrapper(env, rng)


def collected(path="direct", **config):
    spec = NetworkSpec("mlp", (1, 1, 3), 3, latent=4)
    trainer = make_trainer(path, SMALL | config, adapt(ColourGame(side=1)), spec=spec)
    rollout = trainer.collect()
    batch = dict(flatten(rollout)) | {"cliprange": 0.2, "ent_coef": 0.0}
    return rollout, trainer.agent.learners["policy"].probe(batch)[0]


def neglogps(logits, actions):
    return -np.take_along_axis(log_softmax(logits, axis=2), actions[..., None], 2)[..., 0]


@pytest.mark.parametrize("path", ["direct", "xla"])
def test_the_loss_sees_the_distribution_that_was_sampled(path):
    rollout, terms = collected(path, addon=Tilted)
    shifted = rollout["logits"] + rollout["logit_shift"]
    np.testing.assert_allclose(
        rollout["neglogps"], neglogps(shifted, rollout["actions"]), atol=1e-5
    )
    assert rollout["logit_shift"].std() > 2 and terms["approxkl"] < 1e-10


def test_a_run_without_the_hook_records_nothing_for_it():
    assert not collected()[0].keys() & {"logits", "logit_shift", "next_logits"}


def test_an_algorithms_wrapper_draws_the_actions_and_its_loss_gets_the_plain_logits():
    rollout, terms = collected(algorithm=Exploring)
    assert "logit_shift" not in rollout
    change = rollout["neglogps"] - neglogps(rollout["logits"], rollout["actions"])
    assert terms["approxkl"] == pytest.approx(np.square(change).mean() / 2, rel=1e-4) != 0
    np.testing.assert_array_equal(rollout["next_logits"][:, :-1], rollout["logits"][:, 1:])
    by_frame = {
        o.tobytes(): x for o, x in zip(rollout["obs"][:, 0], rollout["logits"][:, 0], strict=True)
    }
    assert all(
        any(np.allclose(x, y) for y in by_frame.values()) for x in rollout["next_logits"][:, -1]
    )


def test_an_algorithms_wrapper_comes_after_the_addons():
    algorithm = type("Mine", (PPO2,), {"wrap_env": always(2)})
    rollout, _ = collected(algorithm=algorithm, addon=Tilted)
    assert (rollout["actions"] == 2).all() and rollout["logit_shift"].max() < 20


@pytest.mark.parametrize(
    ("hook", "error", "words"),
    [
        (lambda self, x: x[0], UsageError, r"Bad.logits must be an array of shape \(16, 3\)"),
        (lambda self, x: None, UsageError, "not NoneType"),
        (lambda self, x: np.full(x.shape, -1e300), RunError, "Bad.logits has values that are not"),
        (lambda self, x: x - np.inf, RunError, "Bad.logits has values that are not finite"),
    ],
)
def test_a_bad_result_is_blamed(hook, error, words):
    wrapper = type("Bad", (EnvWrapper,), {"logits": hook})
    with pytest.raises(error, match=words):
        collected(addon=addon(wrap_env=lambda self, env, rng: wrapper(env, rng)))


def test_a_transform_cannot_drop_the_shift():
    dropping = addon(transform=lambda _, b, rng: {k: v for k, v in b.items() if k != "logit_shift"})
    with pytest.raises(UsageError, match=r"Mine\.transform left out 'logit_shift'"):
        collected(addon=[Tilted, dropping])


@needs_procgen
@pytest.mark.long
def test_ppg_replays_its_buffer_through_the_hook_and_resumes_exactly(tmp_path):
    flags = "--algorithm", "ppg", "--ppg_policy_iterations", 2, "--ppg_aux_epochs", 1, "--resume"
    flags += "--addon", "test_acting:Tilted", "--save_interval", 1
    train(tmp_path / "whole", 3, *flags)
    assert train(cut_back(tmp_path / "whole", 1, tmp_path / "cut"), 3, *flags).stderr == ""
    assert_same_run(tmp_path / "whole", tmp_path / "cut")


@pytest.mark.parametrize("wraps_evaluation", [False, True])
def test_an_addons_rule_applies_outside_training_only_if_it_says_so(tmp_path, wraps_evaluation):
    rule = addon(wrap_env=always(0), wraps_evaluation=wraps_evaluation)
    model = run_experiment(addon=rule, log_dir=tmp_path, total_timesteps=32, **POLE)
    episodes = evaluate_policy(model, episodes=4, trajectories=True)["episodes"]
    assert any(row["trajectory"]["actions"].any() for row in episodes) != wraps_evaluation


@pytest.mark.shared_ranks
def test_test_workers_and_validation_follow_a_rule_that_wraps_evaluation(tmp_path):
    (tmp_path / "left.py").write_text(
        "from train_procgen import Addon, EnvWrapper\n"
        "class Always(EnvWrapper):\n    def logits(self, x): return x + [99, 0]\n"
        "class Left(Addon):\n    wraps_evaluation = True\n"
        "    def wrap_env(self, env, rng): return Always(env, rng)\n"
    )
    flags = "--addon", "left:Left", "--test_worker_interval", 2, "--eval_interval", 2
    train(tmp_path / "run", 2, *flags, base=CARTPOLE, cwd=tmp_path, ranks=2)
    tested, learned = (rows(tmp_path / "run" / f"progress{n}.csv")[-1] for n in ("-test", ""))
    assert float(tested["loss/policy_entropy"]) == 0 and float(learned["eval_eplenmean"]) < 11


def test_a_traced_hook_whose_attribute_changes_during_an_evaluation_is_refused(tmp_path):
    class Counting(EnvWrapper):
        def step(self, actions):
            Remembers.counts[actions[0]] += 1
            return self.env.step(actions)

    class Remembers(Addon):
        wraps_evaluation, counts = True, np.zeros(2, np.float32)

        def wrap_env(self, env, rng):
            return Counting(env, rng)

        def action_logits(self, logits):
            return logits - self.counts

    model = run_experiment(log_dir=tmp_path, total_timesteps=32, **POLE)
    with pytest.raises(UsageError, match=r"Remembers\.counts changes .* override logits"):
        evaluate_policy(model, episodes=2, addon=Remembers)


def test_a_greedy_agent_is_greedy_without_its_code(tmp_path):
    run_experiment(algorithm=Exploring, log_dir=tmp_path / "run", total_timesteps=32, **POLE)
    plain, greedy = (
        evaluate_policy(tmp_path / "run", episodes=4, trajectories=True, deterministic=flag)
        for flag in (False, True)
    )
    assert plain["results"] == greedy["results"] and plain["results"][0]["greedy"]
    obs = np.random.default_rng(0).normal(size=(50, 4))
    load_model(tmp_path / "run").save(tmp_path / "saved")
    (model := load_model(tmp_path / "saved")).export(tmp_path / "exported")
    best = np.argmax(model.forward(obs).logits, axis=1)
    np.testing.assert_array_equal(model.step(obs)[0], best)
    exported = tf.saved_model.load(str(tmp_path / "exported"))(np.float32(obs))
    np.testing.assert_array_equal(exported["actions"], best)
    further = run_experiment(
        load_path=tmp_path / "run", log_dir=tmp_path / "ppo", total_timesteps=32, **POLE
    )
    assert (further.step(obs)[0] != np.argmax(further.forward(obs).logits, axis=1)).any()


@needs_procgen
@pytest.mark.long
def test_a_rule_applies_in_dropout_and_render_and_gets_its_own_column(tmp_path):
    run = shutil.copytree(ROOT / "logs/zoo/maze", tmp_path / "maze")
    rule = "--addon", "no_repeat:NoRepeat", "--repeat_penalty", 1000, "--max_steps", 25
    for name, flags in (
        ("dropout", ("--episodes", 8, "--samples", 2)),
        ("render", ("--level", 1007, "--plain", "--output", "a.gif")),
    ):
        call(name, run, *flags, *rule, cwd=tmp_path)
    call(
        "evaluate",
        run,
        *rule,
        "--episodes",
        8,
        "--store",
        "--name",
        "rule",
        "--trajectories",
        tmp_path / "t",
    )
    for path in (tmp_path / "t").iterdir():
        steps = np.load(path)
        tried = {}
        for frame, action in zip(steps["obs"], steps["actions"], strict=True):
            earlier = tried.setdefault(frame.tobytes(), [])
            assert action not in earlier or len(earlier) >= 15
            earlier.append(action)
    report = report_of(tmp_path, "maze", "--evaluation", "rule", "default", "--markdown", "t.md")
    assert list(report.runs) == ["Fast (rule)", "Fast (default)"]
    assert report.rows[1]["test"] == pytest.approx(5.14)
    assert "The evaluation rule played 8 episodes, with the add-on no_repeat" in report.caption
    assert "The evaluation default played 1,000 episodes." in report.caption
    flags = "maze", "--evaluation", "default", "rule", "--published"
    assert "changed the game" in call("graph", *flags, cwd=tmp_path, code=2).stderr
