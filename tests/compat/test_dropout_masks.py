"""Each sample keeps its rollout mask, so PPO's ratio is 1 until the weights move."""

import numpy as np
import pytest
from reference import seeded_weights
from support import needs_procgen
from toys import SMALL, make_agent, make_trainer, model_around

from train_procgen import Runner
from train_procgen.envs.procgen import make_procgen
from train_procgen.networks.spec import NetworkSpec
from train_procgen.settings.environment import EnvConfig

pytestmark = needs_procgen
# With this as cliprange, clipfrac is the share of samples whose ratio is further from 1.
TOLERANCE = 1e-5
SPEC = NetworkSpec(depths=(16, 16), latent=16)
NETWORK = {"spec": SPEC, "weights": seeded_weights(SPEC)}


def share_off_one(masks="rollout", path="direct", **compute):
    config = {"dropout": 0.3, "dropout_masks": masks}
    model = model_around(make_agent(path, **NETWORK, config=config, **compute))
    # In a maze many frames repeat exactly, each time under another mask.
    env = make_procgen(EnvConfig(env_name="maze", num_levels=1), 4, 0).env
    runner = Runner(env=env, model=model, nsteps=6, gamma=0.99, lam=0.95)
    first, second = runner.run(), runner.run()
    batch = [np.concatenate(pair) for pair in zip(first[:6], second[:6], strict=True)]
    assert len(set(batch[4])) == 48
    shares = []
    for rows in np.random.default_rng(0).permutation(48).reshape(3, -1):
        shares.append(model.train(0, TOLERANCE, *(column[rows] for column in batch))[4])
        model.step(batch[0][:2], training=True)  # acting between minibatches loses no mask
        runner.run()
    np.testing.assert_array_equal(model.value(batch[0]), model.value(batch[0]))
    return np.mean(shares)


@pytest.mark.parametrize(("path", "size"), [("direct", 3), ("direct", 64), ("native", 5)])
def test_by_hand(path, size):
    assert share_off_one(path=path, microbatch_size=size) == 0


def test_a_runner_can_play_without_dropout_and_training_on_that_warns():
    model = model_around(make_agent(**NETWORK, config={"dropout": 0.3}))
    env = make_procgen(EnvConfig(), 2, 0).env
    batch = Runner(env=env, model=model, nsteps=2, gamma=1, lam=1, training=False).run()[:6]
    np.testing.assert_allclose(batch[4], model.value(batch[0]), atol=1e-5)
    with pytest.warns(UserWarning, match="trained without dropout"):
        assert model.train(0, TOLERANCE, *batch)[4] == 0


def test_fresh_masks_move_the_ratio():
    assert share_off_one("fresh") > 0.9


@pytest.mark.parametrize("path", ["direct", "xla"])
def test_in_the_trainer(path):
    flags = {"num_envs": 3, "nsteps": 4, "nminibatches": 2, "dropout": 0.3, "lr": 0}
    trainer = make_trainer(
        path, flags | {"cliprange": TOLERANCE}, spec=SMALL, weights=seeded_weights(SMALL)
    )
    assert [trainer.run_update()["loss/clipfrac"] for _ in range(2)] == [0, 0]
