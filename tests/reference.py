"""The original program's outputs, the weights they start from, and how close we must come."""

from pathlib import Path

import numpy as np
from toys import make_agent

from train_procgen.networks.spec import NetworkSpec

DATA = Path(__file__).parent / "data" / "reference"
ONE_RANK = dict(np.load(DATA / "update_one_rank.npz"))

SCALARS = {"cliprange": 0.2, "ent_coef": 0.01}

# Absolute for outputs and stats; relative to the norm for the gradient and the weights' change.
# Rounding alone can fail `clipfrac`, which changes in steps of 1/32: some samples lie about 0.005
# from the clipping threshold.
TOLERANCES = {
    "float32": {"outputs": 2e-5, "gradient": 1e-4, "stats": 2e-4, "change": 1e-2, "after": 2e-3},
    # The batch has a max-pool window whose two largest values are 3e-8 apart. The C kernel rounds
    # differently and may pick the other, which changes the gradient by 3e-3.
    "native": {"outputs": 2e-5, "gradient": 5e-3, "stats": 2e-4, "change": 1e-2, "after": 2e-3},
    "bfloat16": {"outputs": 0.06, "gradient": 0.25, "stats": 0.03, "change": 0.3},
}


def seeded_weights(spec=None):
    spec, rng, weights = spec or NetworkSpec(), np.random.RandomState(0), {}
    for name, shape in (spec.impala_shapes() | spec.head_shapes()).items():
        fans = np.prod(shape[:-2]) * sum(shape[-2:])
        limit = 0.05 if len(shape) == 1 else np.sqrt(6 / fans)
        weights[name] = rng.uniform(-limit, limit, shape).astype(np.float32)
    return weights


def samples(arrays):
    return np.concatenate([a.ravel()[:: -(-a.size // 251) | 1] for a in arrays])


def relative_error(ours, theirs):
    return np.linalg.norm(ours - theirs) / np.linalg.norm(theirs)


def change_samples(weights):
    return samples([weights[name] - start for name, start in seeded_weights().items()])


def minibatch(rows=slice(None)):
    """The arguments of Model.train after lr and cliprange."""
    names = ("obs", "returns", None, "actions", "old_values", "old_neglogpacs")
    return [ONE_RANK[name][rows] if name else None for name in names]


def as_batch():
    """The same minibatch as a learner takes it."""
    obs, returns, _, actions, values, neglogps = minibatch()
    old = {"returns": returns, "values": values, "neglogps": neglogps}
    return old | {"obs": obs, "actions": actions, "advantages": returns - values} | SCALARS


def ppg_rollout_errors(ranks, case):
    """The largest difference from the authors' scaled rewards, returns and advantages."""
    config = {"algorithm": "ppg", "num_envs": 3, "nminibatches": 1, "ppg_architecture": "detach"}
    spec, theirs = NetworkSpec("mlp", (1,), 2, latent=1), np.load(DATA / "ppg_rollout.npz")
    scaler, ppg = (make_agent(spec=spec, config=config, ranks=ranks).algorithm for _ in range(2))
    raw, dones, values = (theirs[name][ranks.rank].T for name in ("raw_rewards", "dones", "values"))
    errors = []
    for steps in (slice(0, 48), slice(48, 96)):
        rollout = {
            "rewards": raw[:, steps],
            "dones": dones[:, steps].astype(bool),
            "final_values": 0,
        }
        rollout |= {"values": values[:, steps], "next_values": values[:, 1:][:, steps]}
        ours = ppg.standardize(ppg.advantages(rollout)) | {
            "scaled_rewards": scaler.scale_rewards(rollout)
        }
        errors += [np.abs(ours[n] - theirs[f"{case}/{n}"][ranks.rank, steps].T).max() for n in ours]
    return max(errors)
