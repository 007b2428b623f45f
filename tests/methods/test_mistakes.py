"""A mistake in a user's method works as its author meant, or is refused under its own name."""

import itertools
import random
from typing import ClassVar

import mistakes
import numpy as np
import pytest
from support import CARTPOLE, assert_same_arrays, assert_same_run, cut_back, rows, train
from toys import ColourGame, addon, make_agent

from train_procgen import (
    PPO2,
    Addon,
    Algorithm,
    EnvWrapper,
    Optimizer,
    learn,
    option,
    run_experiment,
)
from train_procgen.errors import RunError, UsageError
from train_procgen.methods.hooks import hooks_in_use, require_spelling
from train_procgen.networks.spec import NetworkSpec
from train_procgen.runtime.backend import tf

QUICK = {"network": "mlp", "nsteps": 4, "nminibatches": 2, "noptepochs": 1, "seed": 0}
POLE = QUICK | {"env_name": "CartPole-v1", "num_envs": 2, "total_timesteps": 32}
VECTORS = NetworkSpec("mlp", (1,), 2, latent=2)


def trained(updates=1, **options):
    settings = QUICK | {"total_timesteps": 64 * updates} | options
    return learn(env=ColourGame(side=1), **settings).get_weights()


def algorithm(**members):
    return type("Mine", (PPO2,), members)


def wrapping(**members):
    wrapper = type("Wrapper", (EnvWrapper,), members)
    return addon(wrap_env=lambda self, env, rng: wrapper(env, rng))


def counts_in_loss(self, outputs, batch):
    self.calls += 1
    return {}


def without_addons(self):
    self.learner = self.add_learner("policy", self.loss, addons=False)


class NanStep(Optimizer):
    def step(self, name, gradient, weights, slots, lr, count):
        return gradient / 0, slots


class OwnMomentum(Optimizer):
    momenta: ClassVar = {}

    def step(self, name, gradient, weights, slots, lr, count):
        self.momenta[name] = 0.9 * self.momenta.get(name, 0) + gradient
        return lr * self.momenta[name], slots


REFUSED = {
    r"MisspeltHook.reward would have no effect.*Did you mean rewards\?": mistakes.MisspeltHook,
    r"Blind.observations would have no effect.*mean observation\?": mistakes.MisspeltWrapper,
    '"loss" of NoGradient.loss has no gradient': mistakes.NoGradient,
    "LateKerasOptimizer.optimizer made variables after setup.*build": mistakes.LateKerasOptimizer,
    r"'advantages' of Transposed.advantages must be .*\(16, 4\), not \(4, 16\)": {
        "algorithm": mistakes.Transposed
    },
    r"DropsRows.transform returned 'obs' with shape \(16,": {
        "addon": mistakes.DropsRows,
        "microbatch_size": 8,
    },
    r"MisspeltFlag.unsupported has 'lstmm'.*did you mean lstm\?": mistakes.MisspeltFlag,
    "'loss' of LossPerAction.loss must be .* one for each sample": mistakes.LossPerAction,
    # Others of the same kinds.
    r"Mine.wrap_evaluation .* mean wraps_evaluation\?": addon(wrap_evaluation=True),
    "Mine.on_rollout .* The hooks are check, setup": addon(on_rollout=lambda self, rollout: None),
    "rewards belongs in an Addon": {"algorithm": algorithm(rewards=lambda self, rollout: 0)},
    r"Mine.unsupported must be a tuple: write \('lstm',\)": addon(unsupported="lstm"),
    "Mine.loss has no gradient": addon(
        loss=lambda self, o, b: {"loss": tf.stop_gradient(o.values) * b["returns"]}
    ),
    "regularizer .* has no gradient": {"regularizer": ["l2", lambda batch: batch.returns]}
    | {"regularizer_coef": [1, 1]},
    "Regularizers.loss would have no effect.*addons=True": {
        "algorithm": algorithm(setup=without_addons),
        "regularizer": "l2",
    },
    "changes Mine.calls, but its Python code runs only": addon(calls=0, loss=counts_in_loss),
    "OwnMomentum.step changes self.momenta.*slots": {"optimizer": OwnMomentum},
    "Mine.transform left out 'neglogps'": addon(
        transform=lambda self, minibatch, rng: {k: v for k, v in minibatch.items() if k[0] != "n"}
    ),
    "fit of the learner policy got 'returns' with shape": {
        "algorithm": algorithm(
            update=lambda self, r: PPO2.update(self, r | {"returns": r["returns"].T})
        )
    },
    "Mine.after_update must return a dict": addon(after_update=lambda self, rollout: 1.0),
    "Mine.extra_phase must yield the steps": {
        "algorithm": algorithm(extra_phase=lambda self: iter([None]))
    },
    r"Mine.action_logits must return a tensor of \[sample, 3\]": addon(
        action_logits=lambda self, logits: logits[:, :2]
    ),
    "Wrapper.step must return the rewards and the dones": wrapping(step=lambda self, a: None),
    "Wrapper.observation must return an array": wrapping(observation=lambda self, obs: obs[0]),
    "Wrapper.__init__ must call super": wrapping(__init__=lambda self, env, rng: None),
}
NOT_FINITE = {
    "NanReward.rewards": mistakes.NanReward,
    "Mine.advantages": {
        "algorithm": algorithm(
            advantages=lambda self, r: {"advantages": r["values"], "returns": r["values"] * np.nan}
        )
    },
    "Mine.transform": addon(transform=lambda self, m, rng: m | {"returns": m["returns"] * np.nan}),
    # This term is 0, and only its gradient is not finite.
    "gradient of Mine.loss": addon(loss=lambda self, o, b: {"loss": tf.sqrt(0 * o.values)}),
    "Mine.action_logits": addon(action_logits=lambda self, logits: logits * np.nan),
    "Wrapper.step": wrapping(step=lambda self, a: (a * np.nan, self.env.step(a)[1])),
    "Wrapper.observation": wrapping(observation=lambda self, obs: obs * np.nan),
}


def as_settings(mistake):
    return mistake if isinstance(mistake, dict) else {"addon": mistake}


@pytest.mark.parametrize("words", REFUSED)
def test_it_is_refused_in_the_first_update_at_the_latest(words):
    with pytest.raises(UsageError, match=words):
        trained(**as_settings(REFUSED[words]))


@pytest.mark.parametrize("hook", NOT_FINITE)
def test_a_result_that_is_not_finite_blames_its_hook_and_not_the_learning_rate(hook):
    with pytest.raises(RunError, match=f"{hook} .*not finite") as caught:
        trained(**as_settings(NOT_FINITE[hook]))
    assert "learning rate" not in str(caught.value) and "PPO2" not in str(caught.value)


def test_an_optimizers_step_that_is_not_finite_is_blamed():
    with pytest.raises(RunError, match=r"NanStep\.step"):
        trained(optimizer=NanStep)


class Helped(Addon):
    """Its names are like those of hooks, but more than two edits away."""

    SCALE, reward_coef = 2, option(1.0, "")

    def reward_bonus(self, rollout):
        return self.SCALE * rollout["rewards"]

    def describe(self):
        return "Nothing calls this."

    def after_update(self, rollout):
        return {"mean": self.reward_bonus(rollout).mean()}


def test_helpers_constants_and_a_loss_that_is_switched_off_are_no_mistakes():
    require_spelling(Helped)
    require_spelling(type("Own", (Algorithm,), {"setup": print, "loss": PPO2.loss}))
    require_spelling(addon(rewards=Addon.rewards, reward=Addon.rewards, update=lambda self, obs: 0))
    assert hooks_in_use(Helped) == ["after_update"]
    off = addon(loss=lambda self, outputs, batch: {"loss": tf.constant(0.0)})
    logged = {"regularizer": lambda batch: batch.returns, "regularizer_coef": 0}
    assert_same_arrays(trained(addon=[Helped, off, mistakes.OnlyLogs], **logged), trained())


def test_a_misspelt_hook_is_refused_even_if_other_code_mentions_it():
    class Inner(Addon):
        def after_updates(self, rollout):
            return {}

        def setup(self):
            self.columns = self.after_updates

    with pytest.raises(UsageError, match="Did you mean after_update"):
        require_spelling(Inner)


def test_the_summary_lists_the_hooks_and_the_options_that_were_set(tmp_path):
    flags = ("--addon", "mistakes:OnlyLogs", "sticky_actions:StickyActions", "--lr", 0.001)
    shown = train(tmp_path, 1, *flags, "--sticky_probability", 0.5, base=CARTPOLE).stdout
    assert "hooks         OnlyLogs: loss; StickyActions: wrap_env; Sticky: step\n" in shown
    assert "lr 0.001 (default 0.0005)" in shown and "gamma" not in shown
    assert "sticky_probability 0.5 (default 0.25)" in shown
    assert float(rows(tmp_path / "progress.csv")[0]["loss/aux_loss"]) > 0


def test_an_algorithm_that_does_not_mention_the_addons_applies_them():
    assert_same_arrays(
        trained(algorithm=mistakes.IgnoresAddons, regularizer="l2"), trained(regularizer="l2")
    )


def test_a_coefficient_in_the_state_reaches_the_loss_as_one_in_the_batch_does():
    class InTheBatch(mistakes.WarmUp):
        def transform(self, minibatch, rng):
            return minibatch | {"coef": self.state["coef"]}

        def loss(self, outputs, batch):
            return {"loss": batch["coef"] * tf.reduce_sum(tf.square(outputs.latent), 1)}

    assert_same_arrays(trained(3, addon=mistakes.WarmUp), trained(3, addon=InTheBatch))


def following(function, path="direct", **attributes):
    """An add-on with these attributes, `function` of it as traced, and a list of its traces."""
    traces = []

    def traced(outputs, batch):
        traces.append(None)
        return batch["x"] * function(part)

    setup = lambda self: vars(self).update(attributes)  # noqa: E731
    [part] = make_agent(path, spec=VECTORS, config={"addon": [addon(setup=setup)]}).addons
    compiled = part.compile(traced)
    return part, lambda: compiled({"x": np.ones((1, 1))}).item(), traces


@pytest.mark.parametrize("path", ["direct", "xla"])
def test_floats_that_keep_changing_are_fed_and_not_traced_again(path):
    def function(part):
        return part.coef + tf.reduce_sum(part.state.get("table", {"row": 0.0})["row"])

    part, result, traces = following(function, path, coef=1.0)
    assert result() == 1
    totals = set()
    for count in range(2, 8):
        part.coef, part.state["table"] = float(count), {"row": np.full(2, 10.0 * count)}
        part.state["unread"] = count
        assert result() == 21 * count
        totals.add(len(traces))
    assert len(totals) == 1  # only the first change traces again


def test_code_that_needs_pythons_numbers_is_traced_again_with_a_warning():
    part, result, _ = following(lambda part: min(part.coef, 3.0) * part.sign, coef=0.0, sign=1)
    found = [result()]
    with pytest.warns(UserWarning, match="each change of Mine.coef traces"):
        for part.coef, part.sign in ((1.0, 1), (2.0, -1), (5.0, -1)):
            found.append(result())
    assert found == [0, 1, -2, -3]


class RunningMean:
    def __init__(self):
        self.mean, self.counts = 0.0, np.zeros(2)


class Counting(EnvWrapper):
    """It keeps nothing in `state`, and shares an object with its add-on."""

    def __init__(self, env, rng, shared):
        super().__init__(env, rng)
        self.shared, self.offset, self.steps = shared, rng.random(), 0

    def step(self, actions):
        self.steps += 1
        np.add.at(self.shared.counts, actions, 1)
        rewards, dones = self.env.step(actions)
        return rewards * np.sin(self.offset + self.steps), dones


class Sharing(Addon):
    def setup(self):
        self.statistics, self.own_rng = RunningMean(), np.random.default_rng(1)

    def wrap_env(self, env, rng):
        self.updates, self.wrapper = 0, Counting(env, rng, self.statistics)
        return self.wrapper

    def rewards(self, rollout):
        self.scratch = iter([rollout["rewards"].mean()])
        return rollout["rewards"]

    def after_update(self, rollout):
        self.updates += 1
        self.statistics.mean += next(self.scratch) + self.own_rng.random()
        columns = {"updates": self.updates, "steps": self.wrapper.steps}
        return columns | {"mean": self.statistics.mean, "left": self.statistics.counts[0]}


@pytest.mark.long
def test_whatever_a_method_remembers_resumes_exactly(tmp_path, capsys):
    names = "Popped PlainAttribute OwnVariable Float32 KerasOptimizer"
    warm_up = type("Warm", (mistakes.WarmUp,), {"after_update": warm_up_without_a_column})
    addons = [*(getattr(mistakes, name) for name in names.split()), warm_up, Sharing]
    settings = POLE | {"addon": addons, "save_interval": 1, "resume": True}
    run_experiment(log_dir=tmp_path / "whole", **settings)
    run_experiment(log_dir=cut_back(tmp_path / "whole", 2, tmp_path / "cut"), **settings)
    assert_same_run(tmp_path / "cut", tmp_path / "whole")
    last = rows(tmp_path / "cut" / "progress.csv")[-1]
    assert [float(last[name]) for name in ("updates", "steps", "coef")] == [4, 16, 40]
    assert not any(words in "".join(capsys.readouterr()) for words in ("not exact", "not saved"))


def warm_up_without_a_column(self, rollout):
    self.state["coef"] += 0.1


def test_what_cannot_be_saved_is_refused_once_a_later_update_reads_it():
    def after_update(self, rollout):
        self.counter = getattr(self, "counter", None) or itertools.count()

    with pytest.raises(UsageError, match=r"a later update reads .* Mine\.counter holds a count"):
        trained(2, addon=addon(after_update=after_update))


def test_a_librarys_object_and_global_random_numbers_are_reported(tmp_path, capsys):
    mine = addon(
        setup=lambda self: setattr(self, "counter", itertools.count()),
        after_update=lambda self, rollout: {"draw": random.random()},
    )
    with pytest.warns(UserWarning, match="global generator .* use self.rng"):
        run_experiment(log_dir=tmp_path, **POLE | {"addon": mine, "total_timesteps": 8})
    assert "they are not saved: Mine.counter (count)" in capsys.readouterr().out


SHRINKING = """
from train_procgen import Addon, option

class Shrinking(Addon):
    shares_noise = option(True, "")

    def after_update(self, rollout):
        bias = self.network.variables["pi/b"]
        noise = self.rng.normal(0, 1e-3, bias.shape)
        bias.assign(0.5 * bias + (self.gather(noise)[0] if self.shares_noise else noise))
"""


@pytest.mark.shared_ranks
def test_weights_may_be_assigned_only_alike_on_all_learners(tmp_path):
    (tmp_path / "shrinking.py").write_text(SHRINKING)
    flags = ("--addon", "shrinking:Shrinking", "--test_worker_interval", 3)
    options = {"base": CARTPOLE, "cwd": tmp_path, "ranks": 3}
    assert train("alike", 1, *flags, **options).stderr == ""
    refusal = train("apart", 1, *flags, "--shares_noise", "false", code=2, **options).stderr
    assert "pi/b differs between the learners of ranks 0 and 1" in refusal
