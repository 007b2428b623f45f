"""What setup makes is saved, and a resume that would make it otherwise is refused."""

from pathlib import Path

import numpy as np
import pytest
from support import CARTPOLE, assert_same_run, cut_back, rows, train

from train_procgen import Addon


class Draws(Addon):
    def setup(self):
        self.projection = np.random.default_rng().normal(size=3)

    def loss(self, outputs, batch):
        return {"loss": float(self.projection[0]) * outputs.values}

    def after_update(self, rollout):
        return {"first": self.projection[0]}


class Decays(Addon):
    def setup(self):
        self.state["decay"] = 1 / self.config.timesteps_per_proc


class Shares(Addon):
    def setup(self):
        self.share = 1 / self.config.num_envs


class Constant(Addon):
    def setup(self):
        self.names, self.noise = {"a", "b", "c"}, self.rng.normal(size=2)
        self.env_state["ages"] = np.zeros(self.config.num_envs)


def run(folder, updates, addon, *flags, **options):
    flags = "--addon", f"test_saved_setup:{addon}", "--resume", "--save_interval", 1, *flags
    return train(folder, updates, *flags, base=CARTPOLE, **options)


def test_an_array_that_setup_draws_is_the_same_after_a_stop(tmp_path):
    run(tmp_path / "whole", 3, "Draws")
    run(stopped := cut_back(tmp_path / "whole", 1, tmp_path / "stopped"), 3, "Draws")
    assert len({row["first"] for row in rows(stopped / "progress.csv")}) == 1
    assert_same_run(tmp_path / "whole", stopped)


@pytest.mark.parametrize(("addon", "name"), [("Draws", "projection"), ("Decays", "state['decay']")])
def test_an_extension_is_refused_if_setup_makes_another_value(tmp_path, addon, name):
    run(tmp_path, 1, addon)
    before = (tmp_path / "config.json").read_text()
    assert f"another value of {addon}.{name} than" in run(tmp_path, 2, addon, code=2).stderr
    assert (tmp_path / "config.json").read_text() == before


def test_an_extension_is_exact_if_setup_makes_the_same_values(tmp_path):
    for folder, updates in (("whole", 2), ("extended", 1), ("extended", 2)):
        run(tmp_path / folder, updates, "Constant")
    assert_same_run(tmp_path / "whole", tmp_path / "extended")


@pytest.mark.shared_ranks
def test_other_ranks_are_refused_if_setup_makes_another_value(tmp_path):
    (tmp_path / "test_saved_setup.py").write_text(Path(__file__).read_text())
    run(tmp_path / "whole", 2, "Shares", cwd=tmp_path)
    stopped = cut_back(tmp_path / "whole", 1, tmp_path / "stopped")
    refused = run(stopped, 2, "Shares", ranks=2, code=2, cwd=tmp_path).stderr
    assert "other ranks, as setup now makes another value of Shares.share" in refused
