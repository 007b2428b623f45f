"""A value that is learned as a distribution, by the example HL-Gauss."""

import numpy as np
import pytest
from hl_gauss import HLGauss
from reference import as_batch
from scipy import special, stats
from support import rows
from toys import SMALL, ColourGame, gradient_of, make_agent

from train_procgen import learn, load_model

OPTIONS = {"algorithm": HLGauss, "hl_bins": 9, "hl_limit": 2.0}


def test_the_value_is_the_mean_and_the_loss_a_cross_entropy_to_a_gaussian():
    agent, batch = make_agent(spec=SMALL, config=OPTIONS), as_batch()
    outputs, support = agent.worker.network({"obs": batch["obs"]}), np.linspace(-2, 2, 9)
    shares = special.softmax(outputs.value_logits, axis=1)
    np.testing.assert_allclose(outputs.values, shares @ support, atol=1e-6)

    returns = batch["returns"].clip(-2, 2)[:, None]
    targets = np.diff(stats.norm.cdf(np.linspace(-2.25, 2.25, 10), returns, 0.75 * 0.5))
    targets /= targets.sum(1, keepdims=True)
    gradient, terms = gradient_of(agent, batch)
    assert terms[0] == pytest.approx(-(targets * np.log(shares)).sum(1).mean(), rel=1e-5)
    np.testing.assert_allclose(gradient["vf/b"], 0.5 * (shares - targets).mean(0), atol=1e-6)


@pytest.mark.learning
def test_it_learns_the_return_and_is_loaded_without_its_code(tmp_path):
    options = {"network": "mlp", "nsteps": 8, "lr": 0.003, "seed": 0, "scale_rewards": False}
    learn(env=ColourGame(side=1), total_timesteps=128 * 20, log_dir=tmp_path, **options, **OPTIONS)
    assert float(rows(tmp_path / "progress.csv")[-1]["eprewmean"]) > 0.9
    values = load_model(tmp_path).value(ColourGame(side=1).observe()[1]["rgb"])
    np.testing.assert_allclose(values, 1, atol=0.15)  # the reward itself, as it is not scaled
    with pytest.raises(ValueError, match="another value_support"):
        learn(env=ColourGame(side=1), total_timesteps=128, load_path=tmp_path, **options)
