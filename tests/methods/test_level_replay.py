"""Prioritized Level Replay, on real Procgen."""

from collections import defaultdict

import numpy as np
import pytest
from support import needs_procgen
from toys import SMALL, make_agent

from train_procgen.envs.procgen import make_procgen
from train_procgen.methods.level_replay import by_rank, by_staleness
from train_procgen.settings.training import TrainConfig


def replayed(num_envs, **settings):
    easy = {"env_name": "starpilot", "distribution_mode": "easy", "curriculum": "plr"}
    agent = make_agent(spec=SMALL, config=easy | settings | {"num_envs": num_envs})
    [addon] = agent.addons
    return addon, addon.wrap_env(
        make_procgen(agent.worker.config, num_envs, 0), np.random.default_rng(0)
    )


def test_the_two_distributions():
    scores, started = np.full(4, np.nan), np.array([1, 3, 0, 2])
    assert by_rank(scores, 0.1).tolist() == by_staleness(scores, started).tolist() == [0.25] * 4
    scores[:3] = 0.5, 2, 1
    np.testing.assert_allclose(by_rank(scores, 0.5), np.array([4, 36, 9, 0]) / 49)
    np.testing.assert_allclose(by_staleness(scores, started), np.array([3, 1, 4, 0]) / 8)
    assert by_rank(scores, 1e-9).tolist() == [0, 1, 0, 0]


@needs_procgen
@pytest.mark.long
def test_the_level_chosen_is_played_and_the_last_reward_survives():
    addon, env = replayed(4, env_name="maze,starpilot", start_level=50, num_levels=30)
    config, chosen = addon.config, [50 + level for _, level in env.state["starts"]]

    def twin(index):
        level = config.on_levels(chosen[index], 1).as_dict()
        return make_procgen(TrainConfig(**level | {"env_name": config.games[index % 2]}), 1, 5)

    rng, twins, last_rewards = np.random.default_rng(0), list(map(twin, range(4))), []
    for _ in range(700):
        assert env.level_seeds().tolist() == chosen
        np.testing.assert_array_equal(env.obs, [each.obs[0] for each in twins])
        actions, earlier = rng.integers(15, size=4), len(env.state["starts"])
        rewards, dones = env.step(actions)
        starts = iter(env.state["starts"][earlier:])
        for index in range(4):
            assert twins[index].step(actions[index, None]) == (rewards[index], dones[index])
            if dones[index]:
                chosen[index] = 50 + next(starts)[1]
                twins[index] = twin(index)
                last_rewards.append(rewards[index])
    assert 10 in last_rewards  # a maze's only reward comes on its last step


@needs_procgen
def test_unplayed_levels_come_first_and_scores_span_rollouts():
    addon, env = replayed(2, num_levels=6, plr_staleness=0, plr_temperature=0.01)
    rng, running, latest = np.random.default_rng(0), defaultdict(list), {}
    order, spans = env.level_seeds().tolist(), []
    for _ in range(40):
        advantages, best = rng.normal(size=(2, 16)), max(latest, key=latest.get, default=None)
        levels, dones = np.zeros((2, 16), int), np.zeros((2, 16), bool)
        for t in range(16):
            levels[:, t] = env.level_seeds()
            dones[:, t] = env.step(rng.integers(15, size=2))[1]
            for index in range(2):
                running[index].append(abs(advantages[index, t]))
                if dones[index, t]:
                    spans.append(len(running[index]))
                    latest[levels[index, t]] = np.mean(running.pop(index))
                    order.append(env.level_seeds()[index])
                    assert len(order) <= 6 or order[-1] == best
        columns = addon.after_update(
            {"advantages": advantages, "level_seeds": levels, "dones": dones}
        )
    assert sorted(order[:6]) == list(range(6)) and len(order) > 10 and min(spans) > 16
    assert addon.state["scores"][0] == pytest.approx([latest[level] for level in range(6)])
    assert columns["plr/scored_levels"] == 6
