"""Unbiased scores: the choice of episodes, the statistics, and the two commands."""

import json
import zlib
from collections import Counter
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from scipy import stats
from support import ROOT, STORED_RUN, call, latest, needs_procgen, rows

from train_procgen.core.actor_memory import ActorMemory
from train_procgen.envs.procgen_pool import PooledGame
from train_procgen.evaluation.actors import play_episodes
from train_procgen.evaluation.episodes import Episode, RunningEpisode, make_episode_env
from train_procgen.evaluation.evaluator import Evaluator
from train_procgen.evaluation.levels import LevelSet, level_sets, plan_episodes
from train_procgen.evaluation.mc_dropout import disagreements
from train_procgen.evaluation.scores import difference, estimate, score
from train_procgen.evaluation.targets import open_targets
from train_procgen.runtime.ranks import Ranks
from train_procgen.settings.environment import EnvConfig
from train_procgen.settings.games import GAMES, LEVEL_LIMIT
from train_procgen.settings.level_history import extended
from train_procgen.storage.checkpoint import write_checkpoint
from train_procgen.storage.lookup import checkpoint_path, find_checkpoints


def tasks_for(count, **env):
    return plan_episodes(LevelSet("chosen", EnvConfig(**env)), count, 0)


def uniform(batch_size, make_env=make_episode_env):
    def start(task):
        return RunningEpisode(task, make_env(task), lambda obs: ActorMemory(obs, 1, None))

    def act(running):
        return np.array([int(15 * each.action_rng.random()) for each in running])

    hooks = {"start": start, "act": act, "step": RunningEpisode.step, "close": lambda: None}
    return SimpleNamespace(batch_size=batch_size, threads=2, **hooks)


def variant(path, **settings):
    checkpoint = latest(STORED_RUN)
    settings = checkpoint.settings | {"load_path": None} | settings
    write_checkpoint(
        path, replace(checkpoint, settings=settings, trained_on=extended([], [settings]))
    )
    return path


class Countdown:
    """An even level lasts 1 step and is lost; an odd one lasts 99 and is won."""

    has_time_limit, truncated = True, [False]

    def __init__(self, task):
        won = task.level % 2
        self._left = 99 if won else 1
        self.won, self.close, self.obs = lambda: bool(won), list, np.zeros((1, 1))

    def step(self, _action):
        self._left -= 1
        return np.ones(1), np.array([self._left == 0])


@pytest.mark.parametrize("batch", [1, 7, 64])
def test_long_episodes_count_as_much_as_short_ones(batch):
    episodes = play_episodes(tasks_for(40, num_levels=10), uniform(batch, Countdown))
    result = score(episodes, EnvConfig())
    assert (result.episodes, result.mean_return, result.mean_length) == (40, 50, 50)
    assert (result.win_rate, result.normalized_return) == (0.5, (50 - 5) / (10 - 5))


@given(st.integers(1, 40), st.integers(1, 100), st.integers(0, 1000))
def test_levels_are_played_evenly(levels, episodes, start):
    counts = Counter(t.level for t in tasks_for(episodes, num_levels=levels, start_level=start))
    plays = [counts[level] for level in range(start, start + levels)]
    assert sum(plays) == episodes and max(plays) - min(plays) <= 1


def test_each_of_several_games_covers_the_levels():
    tasks = tasks_for(8, env_name="maze,heist", num_levels=4)
    assert len({(task.game, task.level) for task in tasks}) == 8


@given(st.integers(0, LEVEL_LIMIT - 2), st.integers(1, LEVEL_LIMIT - 1))
def test_test_levels_are_disjoint_from_training_levels(start, count):
    config = EnvConfig(start_level=start, num_levels=min(count, LEVEL_LIMIT - start))
    seen, unseen = (levels.env.levels for levels in level_sets(config, []))
    assert len(unseen) > 0 and (unseen.start >= seen.stop or unseen.stop <= seen.start)


@needs_procgen
def test_the_level_planned_is_played_whatever_the_batch():
    tasks = tasks_for(6, env_name="maze", distribution_mode="easy")
    assert [make_episode_env(t).env.get_info()[0]["level_seed"] for t in tasks] == [
        t.level for t in tasks
    ]
    episodes = play_episodes(tasks, uniform(4))
    assert episodes == play_episodes(tasks, uniform(1))
    assert {(e.won, e.total, e.length == 500) for e in episodes} == {(1, 10, 0), (0, 0, 1)}


@needs_procgen
@pytest.mark.parametrize(
    ("games", "count", "batch"),
    [(",".join(GAMES), 32, 20), ("starpilot", 40, 24)],
    ids=["all", "one"],
)
def test_games_stepped_as_a_batch_equal_games_stepped_alone(games, count, batch):
    """Frame for frame, while games come and go, and the batch grows and shrinks."""

    def play(make_env):
        frames = dict.fromkeys(range(count), 0)

        def start(task):
            memory = partial(ActorMemory, frame_stack=1, states=None)
            return RunningEpisode(task, make_env(task), memory, max_steps=10 + 3 * task.index)

        def step(running, action):
            frames[running.task.index] = zlib.crc32(running.memory.obs, frames[running.task.index])
            running.step(action)

        actor = uniform(batch)
        actor.start, actor.step = start, step
        tasks = tasks_for(count, env_name=games, distribution_mode="easy")
        return play_episodes(tasks, actor), frames

    episodes, frames = play(lambda task: PooledGame(task.single_level()))
    assert (episodes, frames) == play(make_episode_env)
    assert {episode.capped for episode in episodes} == {True, False}


def test_intervals_agree_with_scipy():
    a, b = [1.0, 2, 4, 9, 3], [0.0, 1, 1]
    assert estimate(a)[1:] == pytest.approx(stats.ttest_1samp(a, 0).confidence_interval())
    welch = stats.ttest_ind(a, b, equal_var=False).confidence_interval()
    a, b, twos, ones = ([Episode("maze", 0, x) for x in xs] for xs in (a, b, [2, 2], [1, 1]))
    assert difference(a, b)[1:] == pytest.approx(welch)
    assert difference(twos, ones) == (1, 1, 1)
    one = score(
        [Episode("maze", 0, 10.0, 5)], EnvConfig(env_name="maze", distribution_mode="memory")
    )
    assert one.ci_low is one.std_return is one.normalized_return is None


def test_disagreements():
    probabilities = np.array([[[1.0, 0], [0, 1]], [[0.7, 0.3], [0.7, 0.3]]])
    found = disagreements(probabilities, np.array([[0.0, 2], [1, 1]]))
    np.testing.assert_allclose(found, [[1, 0], [np.log(2), 0], [np.sqrt(2), 0]], atol=1e-12)


@pytest.mark.parametrize(
    ("stored", "flags", "levels", "reason"),
    [
        ({"num_levels": 0, "start_level": 9}, {}, range(LEVEL_LIMIT), "unlimited"),
        ({"num_levels": 0}, {"start_level": 9}, range(9, LEVEL_LIMIT), "chosen"),
        ({}, {"num_levels": 5, "start_level": 7}, range(7, 12), "chosen"),
        ({"start_level": 9}, {"num_levels": 0}, range(LEVEL_LIMIT), "chosen"),
        ({}, {"env_name": "maze"}, range(200), "another game"),
        (
            {"env_name": "maze", "distribution_mode": "exploration", "num_levels": 0},
            {},
            range(158988835, 158988836),
            "exploration",
        ),
    ],
)
def test_one_range_and_why_there_is_no_gap(tmp_path, stored, flags, levels, reason):
    path = variant(tmp_path / "model", restrict_themes=True, **stored)
    [target] = open_targets([path], flags)
    [played] = target.level_sets
    assert played.env.levels == levels and played.env.restrict_themes
    assert reason in target.no_gap


@needs_procgen
def test_sequential_levels_have_no_win_rate_and_no_normalized_score(tmp_path):
    model = variant(tmp_path / "model", use_sequential_levels=True)
    call("evaluate", model, "--episodes", 2, "--json", tmp_path / "out.json")
    for result in json.loads((tmp_path / "out.json").read_text())["results"]:
        assert result["win_rate"] is result["normalized_return"] is None


@needs_procgen
def test_all_checkpoints_are_not_held_at_once_and_pruned_ones_are_passed_over(tmp_path, capsys):
    for update in range(1, 12):
        write_checkpoint(
            checkpoint_path(tmp_path, update), replace(latest(STORED_RUN), update=update)
        )
    flags = {"checkpoint": "all"}
    listing = find_checkpoints(tmp_path, "all")
    assert next(listing)[1].update == 11
    checkpoint_path(tmp_path, 1).unlink()
    assert [checkpoint.update for _, checkpoint in listing] == list(range(10, 1, -1))

    targets = open_targets([tmp_path], flags)
    assert [target.update for target in targets if not target.checkpoint] == [2, 3]
    for update in (2, 4):
        checkpoint_path(tmp_path, update).unlink()
    loaded = [target.update for target, _ in Evaluator(flags, Ranks.alone()).each(targets)]
    assert loaded == list(range(3, 12)) and "000002" in capsys.readouterr().err


def test_all_checkpoints_come_oldest_first():
    targets = open_targets([STORED_RUN], {"checkpoint": "all"})
    assert [target.update for target in targets] == [2, 4]


@needs_procgen
@pytest.mark.shared_ranks
def test_evaluate(tmp_path):
    for name, settings in {"=a": {}, "[b]": {"seed": 8}, "c": {"seed": 9, "lr": 1}}.items():
        variant(tmp_path / name, **settings)
    script = ROOT / "eval" / "evaluate.py"
    flags = ("--episodes", 7, "--precision", "float32")
    outputs = ("--json", "out.json", "--csv", "out.csv")
    shown = call(script, "=a", "[b]", "c", *flags, *outputs, cwd=tmp_path, ranks=2)
    assert shown.stderr == "" and shown.stdout.count("[b] at update 4: starpilot, easy") == 1
    report, episodes = json.loads((tmp_path / "out.json").read_text()), rows(tmp_path / "out.csv")
    assert [entry["levels"] for entry in report["results"]] == ["train", "test"] * 3
    assert episodes[0]["run"] == "'=a" and len(episodes) == 42
    train, test = report["results"][:2]
    for entry, played in ((train, episodes[:7]), (test, episodes[7:14])):
        assert entry["mean_return"] == pytest.approx(np.mean([float(e["return"]) for e in played]))
        assert entry["ci_low"] < entry["mean_return"] < entry["ci_high"]
        assert {int(e["level"]) < 200 for e in played} == {entry is train}
    assert report["gaps"][0]["gap"] == pytest.approx(train["mean_return"] - test["mean_return"])
    assert [(s["levels"], s["seeds"]) for s in report["summaries"]] == [
        (name, [7, 8]) for name in ("train", "test", "gap", "new layouts")
    ]

    call("evaluate", "=a", *flags, "--csv", "alone.csv", cwd=tmp_path)
    assert rows(tmp_path / "alone.csv") == episodes[:14]
    assert len(list(tmp_path.iterdir())) == 6


@needs_procgen
@pytest.mark.shared_ranks
def test_dropout(tmp_path):
    model = variant(tmp_path / "$model$", dropout=0.0)
    flags = ("--rates", 0, 0.5, "--samples", 3, "--episodes", 4, "--precision", "float32")
    outputs = ("--json", tmp_path / "out.json", "--plot", tmp_path / "out.png")
    call(ROOT / "eval" / "dropout.py", model, *flags, *outputs, ranks=2)
    off, *others = json.loads((tmp_path / "out.json").read_text())["results"]
    assert (off["dropout"], off["start_level"], off["num_levels"]) == ("off", 2000, 100)
    assert [(e["dropout"], e["rate"]) for e in others] == [
        (name, rate) for rate in (0, 0.5) for name in ("on", "averaged")
    ]
    for entry in others[:2]:  # dropping nothing replays the same episodes
        assert entry["difference"] == {"mean": 0, "ci_low": 0, "ci_high": 0}
        assert entry["mean_length"] == off["mean_length"]
    assert others[1]["value_std"] < 1e-6 < others[3]["value_std"]
    assert Image.open(tmp_path / "out.png").width > 1000
