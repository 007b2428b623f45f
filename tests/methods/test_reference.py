"""We compute what the original computes."""

from types import SimpleNamespace

import numpy as np
import pytest
from reference import (
    DATA,
    ONE_RANK,
    TOLERANCES,
    as_batch,
    change_samples,
    minibatch,
    relative_error,
    samples,
    seeded_weights,
)
from support import PROGRAMS, assert_same_arrays, call
from toys import SMALL, gradient_of, joined, make_agent, model_around, outputs_of

from train_procgen import Runner
from train_procgen.methods.ppo2 import scale_rewards

pytestmark = pytest.mark.reference
ROLLOUT = np.load(DATA / "rollout.npz")


def assert_outputs(agent, suffix, tolerance):
    output = outputs_of(agent, ONE_RANK["obs"])
    np.testing.assert_allclose(output[:, :-1], ONE_RANK[f"logits{suffix}"], rtol=0, atol=tolerance)
    np.testing.assert_allclose(output[:, -1], ONE_RANK[f"values{suffix}"], rtol=0, atol=tolerance)


def assert_forward_pass_and_gradient(agent, allowed):
    assert_outputs(agent, "", allowed["outputs"])

    gradients = list(gradient_of(agent, as_batch())[0].values())
    assert sum(gradient.size for gradient in gradients) == 626_256
    norms = np.array([np.linalg.norm(gradient) for gradient in gradients])
    assert relative_error(samples(gradients), ONE_RANK["grad_samples"]) < allowed["gradient"]
    assert relative_error(norms, ONE_RANK["grad_norms"]) < allowed["gradient"]


@pytest.mark.parametrize(
    "path",
    ["direct", "native", *(pytest.param(p, marks=pytest.mark.slow) for p in ("xla", "bfloat16"))],
)
def test_forward_pass_gradient_and_three_adam_steps(path):
    agent = make_agent(path, weights=seeded_weights())
    allowed = TOLERANCES.get(path, TOLERANCES["float32"])
    assert_forward_pass_and_gradient(agent, allowed)

    model = model_around(agent)
    stats = [model.train(5e-4, 0.2, *minibatch()) for _ in range(3)]
    np.testing.assert_allclose(stats, ONE_RANK["stats"][0], rtol=0, atol=allowed["stats"])
    change = change_samples(model.get_weights())
    assert relative_error(change, ONE_RANK["weight_change_samples"]) < allowed["change"]
    if "after" in allowed:
        assert_outputs(agent, "_after", allowed["after"])


@pytest.mark.long
@pytest.mark.parametrize("path", ["xla", "bfloat16"])
def test_forward_pass_and_gradient_on_the_paths_that_are_slow_on_a_cpu(path):
    agent = make_agent(path, weights=seeded_weights())
    assert_forward_pass_and_gradient(agent, TOLERANCES.get(path, TOLERANCES["float32"]))


@pytest.mark.xla
def test_adam_takes_the_same_steps_under_xla():
    def three_steps(path):
        start = seeded_weights(SMALL)
        model = model_around(make_agent(path, spec=SMALL, weights=start))
        stats = [model.train(5e-4, 0.2, *minibatch(slice(8))) for _ in range(3)]
        return stats, joined(model.get_weights()) - joined(start)

    (stats, change), (expected_stats, expected) = three_steps("xla"), three_steps("direct")
    np.testing.assert_allclose(stats, expected_stats, rtol=0, atol=TOLERANCES["float32"]["stats"])
    assert relative_error(change, expected) < TOLERANCES["float32"]["change"]


@pytest.mark.xla
def test_microbatches_change_only_rounding_and_threads_change_nothing():
    def gradient(path="direct", **compute):
        agent = make_agent(path, spec=SMALL, weights=seeded_weights(SMALL), **compute)
        return np.asarray(agent.algorithm.learner.gradient(as_batch()))

    whole, ragged = gradient(microbatch_size=32), gradient(microbatch_size=5)
    assert relative_error(ragged, whole) < 1e-5
    assert relative_error(gradient("xla", microbatch_size=16), whole) < 1e-5
    np.testing.assert_array_equal(gradient(microbatch_size=5, threads=3), ragged)


@pytest.fixture(scope="module")
def two_ranks(tmp_path_factory, seeded_checkpoint):
    out = tmp_path_factory.mktemp("two_ranks")
    call(PROGRAMS / "reference_update.py", seeded_checkpoint, out, ranks=2)
    return out


@pytest.mark.shared_ranks
@pytest.mark.parametrize(("name", "learners"), [("two_learners", 2), ("learner_and_tester", 1)])
def test_two_ranks(two_ranks, name, learners):
    theirs, allowed = np.load(DATA / f"update_{name}.npz"), TOLERANCES["float32"]
    ranks = [dict(np.load(two_ranks / f"{name}-{rank}.npz")) for rank in range(2)]
    stats = [ours.pop("stats") for ours in ranks][:learners]
    np.testing.assert_allclose(stats, theirs["stats"][:learners], rtol=0, atol=allowed["stats"])
    for ours in ranks:
        values = ours.pop("values")
        np.testing.assert_allclose(values, theirs["values_after"], rtol=0, atol=allowed["after"])
        error = relative_error(change_samples(ours), theirs["weight_change_samples"])
        assert error < allowed["change"]
    assert_same_arrays(*ranks)


def test_reward_scaling():
    rollout = {"rewards": ROLLOUT["raw_rewards"].T, "dones": ROLLOUT["dones"].T.astype(bool)}
    scaled = scale_rewards(rollout, 0.99, {}, {}).T
    assert np.abs(scaled).max() == 10
    np.testing.assert_allclose(scaled, ROLLOUT["scaled_rewards"], rtol=0, atol=1e-5)


class RecordedEnv:
    """Plays the reference's rewards back, through baselines' interface. Frames count the steps."""

    num_envs, time = 4, 0

    def reset(self):
        return np.full((4, 1, 1, 1), self.time, np.uint8)

    def step(self, _actions):
        self.time += 1
        rewards, dones = ROLLOUT["raw_rewards"][self.time - 1], ROLLOUT["dones"][self.time - 1]
        return self.reset(), rewards, dones, [{}] * 4


def test_runner_returns_masks_and_order():
    def value(obs, **_):
        return ROLLOUT["values"][obs.flat[0]]

    def step(obs, **_):
        return np.arange(4), value(obs), None, np.zeros(4)

    model = SimpleNamespace(step=step, value=value)
    runner = Runner(env=RecordedEnv(), model=model, nsteps=96, gamma=0.999, lam=0.95)
    episodes = []
    for index in range(2):
        obs, returns, masks, actions, _, _, states, infos = runner.run()
        np.testing.assert_allclose(returns, ROLLOUT["returns"][index], rtol=0, atol=1e-5)
        np.testing.assert_array_equal(masks, ROLLOUT["masks"][index])
        np.testing.assert_array_equal(obs.ravel(), np.tile(np.arange(96) + 96 * index, 4))
        np.testing.assert_array_equal(actions, np.arange(4).repeat(96))
        assert states is None
        episodes += infos
    assert len(episodes) == ROLLOUT["dones"].sum()
    end, game = np.argwhere(ROLLOUT["dones"])[0]
    raw = ROLLOUT["raw_rewards"][: end + 1, game].sum()
    assert (episodes[0]["r"], episodes[0]["l"]) == (pytest.approx(raw), end + 1)
