"""Prioritized Level Replay, on real Procgen."""

from collections import defaultdict

import numpy as np
import pytest
from support import needs_procgen

from train_procgen.config.training import TrainConfig
from train_procgen.envs.procgen import make_games
from train_procgen.envs.replay import LevelReplay, LevelTable
from train_procgen.parallel.ranks import Ranks


def replayed(count, **settings):
    easy = {"env_name": "starpilot", "distribution_mode": "easy", "curriculum": "plr"}
    config = TrainConfig(**easy | settings)
    games = make_games(config, count, 0)
    return LevelReplay(games, config, Ranks.alone(), np.random.default_rng(0)), games, config


def test_the_two_distributions():
    table = LevelTable(4)
    for level in (2, 0, 3, 1):
        table.start(level)
    assert table.by_rank(0.1).tolist() == table.by_staleness().tolist() == [0.25] * 4
    table.scores[:3] = 0.5, 2, 1
    np.testing.assert_allclose(table.by_rank(0.5), np.array([4, 36, 9, 0]) / 49)
    np.testing.assert_allclose(table.by_staleness(), np.array([3, 1, 4, 0]) / 8)
    assert table.by_rank(1e-9).tolist() == [0, 1, 0, 0]


@needs_procgen
def test_the_level_chosen_is_played_and_the_last_reward_survives():
    replay, games, config = replayed(4, env_name="maze,starpilot", start_level=50, num_levels=30)

    def twin(slot):
        level = config.on_levels(50 + replay.levels[slot], 1).as_dict()
        return make_games(TrainConfig(**level | {"env_name": config.games[slot % 2]}), 1, 5)

    rng, twins, last_rewards = np.random.default_rng(0), list(map(twin, range(4))), []
    for _ in range(700):
        seeds = [info["level_seed"] for info in games.env.get_info()]
        assert seeds == (50 + replay.levels).tolist()
        np.testing.assert_array_equal(replay.frames, [each.frames[0] for each in twins])
        actions = rng.integers(15, size=4)
        rewards, ended = replay.step(actions)
        for slot in range(4):
            assert twins[slot].step(actions[slot, None]) == (rewards[slot], ended[slot])
            if ended[slot]:
                twins[slot] = twin(slot)
                last_rewards.append(rewards[slot])
    assert 10 in last_rewards  # a maze's only reward comes on its last step


@needs_procgen
def test_unplayed_levels_come_first_and_scores_span_rollouts():
    replay, _, _ = replayed(2, num_levels=6, plr_staleness=0, plr_temperature=0.01)
    rng, running, latest = np.random.default_rng(0), defaultdict(list), {}
    order, spans = replay.levels.tolist(), []
    for _ in range(40):
        advantages, best = rng.normal(size=(2, 16)), max(latest, key=latest.get, default=None)
        for t in range(16):
            levels = replay.levels.tolist()
            ended = replay.step(rng.integers(15, size=2))[1]
            for slot in range(2):
                running[slot].append(abs(advantages[slot, t]))
                if ended[slot]:
                    spans.append(len(running[slot]))
                    latest[levels[slot]] = np.mean(running.pop(slot))
                    order.append(replay.levels[slot])
                    assert len(order) <= 6 or order[-1] == best
        columns = replay.score(advantages)
    assert sorted(order[:6]) == list(range(6)) and len(order) > 10 and min(spans) > 16
    assert replay.tables[0].scores == pytest.approx([latest[level] for level in range(6)])
    assert columns["plr/scored_levels"] == 6
