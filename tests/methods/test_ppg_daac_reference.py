"""PPG, DAAC and IDAAC compute what their authors' programs do. Each test prints its errors."""

import re

import numpy as np
import pytest
from reference import DATA, SCALARS, ppg_rollout_errors, relative_error, samples
from support import PROGRAMS, call
from toys import gradient_of, joined, make_agent, outputs_of

from train_procgen.runtime.backend import tf
from train_procgen.runtime.ranks import Ranks

pytestmark = pytest.mark.reference


def our_name(theirs):
    owner, *layer, kind = theirs.split("/")
    part = {"w": "kernel", "b": "bias"}[kind]
    if layer and owner != "order":
        return re.sub("^policy/", "", f"{owner}/layer_{layer[0]}/{part}")
    return theirs if owner in ("pi", "vf") else f"parts/{owner}_{'wb'.index(kind)}/{part}"


class Case:
    """An agent with a reference file's weights, and that file's frames."""

    def __init__(self, file, path, config):
        self.theirs = theirs = dict(np.load(DATA / f"{file}.npz"))
        self.agent, self.errors = make_agent(path, config=config), {}
        self.names, self.start = list(map(our_name, theirs["names"])), {}
        rng = np.random.RandomState(theirs["weight_seed"])
        for name in self.names:
            shape = tuple(self.agent.worker.network.variables[name].shape)
            fans = np.prod(shape[:-2]) * sum(shape[-2:])
            limit = 0.05 if len(shape) == 1 else np.sqrt(6 / fans)
            self.start[name] = rng.uniform(-limit, limit, shape).astype(np.float32)
        self.agent.worker.network.set_weights(self.start)
        sums = [weight.sum(dtype=float) for weight in self.start.values()]
        np.testing.assert_allclose(sums, theirs["weight_sums"], atol=1e-6)
        rng = np.random.RandomState(theirs["frame_seed"])
        cells = rng.randint(0, 192, (16, 8, 8, 3)).repeat(8, 1).repeat(8, 2)
        self.obs = (cells + rng.randint(0, 64, (16, 64, 64, 3))).astype(np.uint8)
        assert (self.obs.sum((1, 2, 3)) == theirs["obs_sums"]).all()
        self.batch = {name: theirs[name] for name in ("actions", "returns", "advantages")}
        self.batch |= {"obs": self.obs, "neglogps": theirs["old_neglogpacs"]} | SCALARS

    def check(self, kind, error, allowed):
        self.errors[kind] = max(self.errors.get(kind, 0), float(error))
        assert error < allowed, kind

    def absolute(self, kind, ours, key, allowed):
        self.check(kind, np.abs(np.asarray(ours) - self.theirs[key]).max(), allowed)

    def outputs(self, suffix, allowed, head_name, head):
        found, kind = outputs_of(self.agent, self.obs), f"outputs{suffix}"
        self.absolute(kind, found[:, :-1], f"logits{suffix}", allowed)
        self.absolute(kind, found[:, -1], f"values{suffix}", allowed)
        extra = self.agent.algorithm.compile(head)(
            {k: v[None] for k, v in self.batch.items() if np.ndim(v)}
        )
        self.absolute(kind, extra[0], head_name + suffix, allowed)

    def gradient(self, learner):
        gradients = gradient_of(self.agent, self.batch, learner)[0]
        ordered = [gradients[name] for name in self.names if name in gradients]
        norms = np.array([np.linalg.norm(gradient) for gradient in ordered])
        for ours, key in ((samples(ordered), "samples"), (norms, "norms")):
            self.check("gradient", relative_error(ours, self.theirs[f"{learner}_grad_{key}"]), 2e-3)

    def weight_change(self, allowed):
        weights = self.agent.worker.network.get_weights()
        change = samples([weights[name] - start for name, start in self.start.items()])
        self.check("change", relative_error(change, self.theirs["weight_change_samples"]), allowed)


@pytest.mark.parametrize(
    ("architecture", "path"),
    [
        ("dual", "direct"),
        ("detach", "direct"),
        ("dual", "native"),
        ("detach", "native"),
        pytest.param("dual", "xla", marks=pytest.mark.slow),
    ],
)
@pytest.mark.long
def test_ppg(architecture, path):
    case = Case(f"ppg_{architecture}", path, {"algorithm": "ppg", "ppg_architecture": architecture})
    ppg, case.batch["old_logits"] = case.agent.algorithm, case.theirs["old_logits"]

    def aux_values(outputs, _):
        return ppg.aux_value(outputs.latent)[:, 0]

    def policy_step():
        terms = ppg.learner.step(case.batch, lr=5e-4)
        clipped, entropy = terms["loss/policy_loss"], terms["loss/policy_entropy"]
        rest = (terms[f"loss/{name}"] for name in ("value_loss", "approxkl", "clipfrac"))
        return [clipped, entropy, clipped - 0.01 * entropy, *rest]

    case.outputs("", 2e-5, "aux_values", aux_values)
    case.gradient("policy")
    case.gradient("aux")
    case.absolute("first losses", gradient_of(case.agent, case.batch, "aux")[1], "aux_stats", 2e-5)
    policy = [policy_step(), policy_step()]
    aux = [list(ppg.aux_learner.step(case.batch, lr=ppg.ppg_aux_lr).values()) for _ in range(2)]
    case.absolute("first losses", policy[0], "policy_stats", 2e-5)
    case.absolute("later losses", [*policy, policy_step()], "cycle_policy_stats", 2e-2)
    case.absolute("later losses", aux, "cycle_aux_stats", 2e-2)
    case.weight_change(0.12)
    # The kernel's rounding decides a near-tie in one ReLU, and with it this error: from weights one
    # bit apart it is either 0.001 or 0.069. The next test holds each of those steps tight instead.
    is_tied = (architecture, path) == ("detach", "native")
    case.outputs("_after", 0.1 if is_tied else 0.05, "aux_values", aux_values)
    print(case.errors)


@pytest.mark.long
def test_at_each_step_of_ppgs_cycle_the_kernel_has_tensorflows_gradient():
    config = {"algorithm": "ppg", "ppg_architecture": "detach"}
    case, oracle = Case("ppg_detach", "native", config), make_agent(config=config)
    batch = case.batch | {"old_logits": case.theirs["old_logits"]}
    frames = [{k: v[i : i + 1] if np.ndim(v) else v for k, v in batch.items()} for i in range(16)]
    for learner in ("policy", "policy", "aux", "aux", "policy"):
        oracle.worker.network.set_weights(case.agent.worker.network.get_weights())
        ours, theirs = (
            [joined(gradient_of(agent, frame, learner)[0]) for frame in frames]
            for agent in (case.agent, oracle)
        )
        errors = list(map(relative_error, ours, theirs))
        assert np.median(errors) < 2e-5
        case.agent.learners[learner].step(batch, lr=5e-4)


@pytest.mark.parametrize(
    "path",
    ["direct", "native", pytest.param("xla", marks=pytest.mark.slow)],
)
@pytest.mark.long
def test_daac(path):
    options = {"daac_value_epochs": 2, "daac_value_interval": 2, "nminibatches": 1}
    case = Case("daac", path, {"algorithm": "daac", **options})
    daac, case.batch["values"] = case.agent.algorithm, case.theirs["old_values"]
    rollout = {name: rows[None] for name, rows in case.batch.items() if np.ndim(rows)}
    rollout["advantages"] = rollout["returns"] - rollout["values"]

    def predicted(outputs, batch):
        return daac.predicted_advantages(outputs, tf.cast(batch["actions"], tf.int32))

    case.absolute("outputs", daac.standardize(rollout)["advantages"][0], "advantages", 2e-5)
    case.outputs("", 2e-5, "predicted_advantages", predicted)
    case.gradient("policy")
    case.gradient("value")
    updates = [daac.update(rollout) for _ in range(3)]
    assert ["loss/value_loss" in metrics for metrics in updates] == [True, False, True]
    updates[1]["loss/value_loss"] = updates[0]["loss/value_loss"]
    names = ("policy_loss", "policy_entropy", "advantage_loss", "value_loss")
    stats = np.array([[metrics[f"loss/{name}"] for name in names] for metrics in updates])
    case.check("first losses", np.abs(stats - case.theirs["stats"])[0, :3].max(), 2e-5)
    case.absolute("later losses", stats, "stats", 2e-3)
    case.weight_change(0.02)
    case.outputs("_after", 0.01, "predicted_advantages", predicted)
    print(case.errors)


@pytest.mark.parametrize(
    "path",
    ["direct", "native", pytest.param("xla", marks=pytest.mark.slow)],
)
@pytest.mark.long
def test_idaac(path, monkeypatch):
    options = {"daac_value_epochs": 2, "daac_value_interval": 2, "nminibatches": 1}
    case = Case("idaac", path, {"algorithm": "idaac", "idaac_order_coef": 0.1, **options})
    idaac, case.batch["values"] = case.agent.algorithm, case.theirs["old_values"]
    rollout = {name: rows[None] for name, rows in case.batch.items() if np.ndim(rows)}
    rollout["advantages"] = rollout["returns"] - rollout["values"]
    pairs = {"partners": case.theirs["partners"], "orders": np.float32(case.theirs["orders"])}
    monkeypatch.setattr(type(idaac), "draw_pairs", lambda *_: {k: pairs[k][None] for k in pairs})
    # In the order of the update's minibatches, the entries need no trace of their own.
    case.batch = {name: case.batch[name] for name in rollout} | SCALARS

    def predicted(outputs, batch):
        return idaac.predicted_advantages(outputs, tf.cast(batch["actions"], tf.int32))

    def order_probs(outputs, batch):
        return tf.exp(idaac.order_log_probs(outputs, batch)[:, 0])

    case.outputs("", 2e-5, "predicted_advantages", predicted)
    case.gradient("value")
    case.batch |= pairs | {"partner_obs": case.obs[pairs["partners"]]}
    case.outputs("", 2e-5, "order_probs", order_probs)
    case.gradient("order")
    # The policy's first gradient comes after the discriminator's first step, which is then undone.
    accuracy = idaac.order_learner.step(case.batch, lr=5e-4)["loss/discriminator_accuracy"]
    assert accuracy == np.mean((case.theirs["order_probs"] > 0.5) == pairs["orders"])
    case.gradient("policy")
    case.agent.worker.network.set_weights(case.start)
    idaac.order_learner.optimizer.restore_state(None)

    updates = [idaac.update(rollout) for _ in range(3)]
    assert ["loss/value_loss" in metrics for metrics in updates] == [True, False, True]
    updates[1]["loss/value_loss"] = updates[0]["loss/value_loss"]
    names = ("policy_loss", "policy_entropy", "advantage_loss", "value_loss")
    names += ("discriminator_loss", "order_loss")
    stats = np.array([[metrics[f"loss/{name}"] for name in names] for metrics in updates])
    case.check("first losses", np.abs(stats - case.theirs["stats"])[0, [0, 1, 2, 4, 5]].max(), 2e-5)
    case.absolute("later losses", stats, "stats", 2e-3)
    case.weight_change(0.02)
    case.outputs("_after", 0.01, "predicted_advantages", predicted)
    print(case.errors)


def test_ppgs_rewards_and_advantages_on_one_rank():
    print(error := ppg_rollout_errors(Ranks.alone(), "one_rank"))
    assert error < 1e-5


@pytest.mark.shared_ranks
def test_ppgs_rewards_and_advantages_on_two_ranks():
    print(error := float(call(PROGRAMS / "ppg_rollout.py", ranks=2).stdout))
    assert error < 1e-5
