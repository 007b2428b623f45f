"""A gap is reported only on levels that the weights are known never to have trained on."""

import json
import shutil
from contextlib import closing

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from studies import report_of, store
from support import PROGRAMS, ROOT, call, latest, needs_procgen, train

from train_procgen import evaluate_policy, load_model
from train_procgen.envs.factory import make_env
from train_procgen.evaluation.episodes import Episode
from train_procgen.evaluation.levels import level_sets, plan_episodes, validation_sets
from train_procgen.evaluation.report import _of_layouts
from train_procgen.evaluation.scores import difference, score
from train_procgen.evaluation.targets import open_targets
from train_procgen.settings.environment import EnvConfig
from train_procgen.settings.games import LEVEL_LIMIT
from train_procgen.settings.level_history import largest_range_outside
from train_procgen.storage.evaluations import read_evaluations, store_evaluations
from train_procgen.storage.lock import take_lock
from train_procgen.storage.migrations import migrate_evaluations
from train_procgen.storage.record import read_record

pytestmark = needs_procgen


def target_of(path, **flags):
    [target] = open_targets([path], flags)
    return target


@given(st.lists(st.tuples(st.integers(0, LEVEL_LIMIT), st.integers(1, LEVEL_LIMIT)), max_size=4))
def test_the_range_outside_touches_none_and_cannot_grow(pairs):
    seen = [range(start, min(start + count, LEVEL_LIMIT)) for start, count in pairs]
    free = largest_range_outside(seen)
    assert not any(max(r.start, free.start) < min(r.stop, free.stop) for r in seen)
    if free:
        assert free.start in [0, *(r.stop for r in seen)]
        assert free.stop in [LEVEL_LIMIT, *(r.start for r in seen)]


@pytest.mark.long
def test_test_levels_avoid_the_levels_of_every_earlier_run(tmp_path):
    train(tmp_path / "a", 1, "--start_level", 200, "--num_levels", 10**9)
    train(tmp_path / "b", 1, "--load_path", tmp_path / "a", "--env_name", "maze", "--num_levels", 0)
    train(tmp_path / "c", 1, "--load_path", tmp_path / "b", "--start_level", 0)
    target = target_of(tmp_path / "c")
    assert target.no_gap is None  # unlimited levels of another game do not count
    assert [each.env.levels for each in target.level_sets] == [
        range(200),
        range(10**9 + 200, LEVEL_LIMIT),
    ]

    flags = ("--load_path", tmp_path / "c", "--env_name", "maze", "--nsteps", 16)
    shown = train(tmp_path / "d", 1, *flags, "--eval_interval", 1, "--eval_episodes", 1)
    assert "may not be unseen" in shown.stderr
    outputs = ("--episodes", 2, "--max_steps", 2, "--json", tmp_path / "out.json")
    assert "no gap: it started from" in call("evaluate", tmp_path / "d", *outputs).stdout
    report = json.loads((tmp_path / "out.json").read_text())
    assert [result["levels"] for result in report["results"]] == ["train", "other"]
    assert report["gaps"][0]["gap"] is None


def test_a_model_that_is_trained_by_hand_no_longer_knows_its_levels(tmp_path):
    train(tmp_path / "run", 1)
    model, zeros = load_model(tmp_path / "run"), np.zeros(2)
    model.save(tmp_path / "same")
    assert target_of(tmp_path / "same").no_gap is None
    model.train(1e-3, 0.2, np.zeros((2, 64, 64, 3)), zeros, None, zeros, zeros, zeros)
    model.save(tmp_path / "changed")
    with pytest.raises(ValueError, match="give --env_name"):
        target_of(tmp_path / "changed")
    assert "not recorded" in target_of(tmp_path / "changed", env_name="starpilot").no_gap
    model.load(tmp_path / "run")
    model.save(tmp_path / "again")
    assert target_of(tmp_path / "again").no_gap is None


@pytest.mark.shared_ranks
def test_learners_with_different_games_are_all_recorded(tmp_path):
    call(PROGRAMS / "two_games.py", tmp_path, ranks=2)
    assert "env_name" not in latest(tmp_path).settings
    for game, levels in (("maze", range(5)), ("heist", range(100, 105))):
        assert target_of(tmp_path, env_name=game).level_sets[0].env.levels == levels


def test_the_share_of_repeated_layouts_and_the_score_without_them(tmp_path):
    """The first frames of Maze show the whole layout, so they are an independent witness."""

    def first_frame(level):
        config = EnvConfig(env_name="maze", distribution_mode="easy", use_backgrounds=False)
        with closing(make_env(config.on_levels(level, 1), 1, 0)) as env:
            return env.obs.tobytes()

    train(tmp_path / "run", 1, "--env_name", "maze")
    report = evaluate_policy(tmp_path / "run", episodes=60, max_steps=30)
    (seen, test), [gap] = report["results"], report["gaps"]
    episodes = [row for row in report["episodes"] if row["levels"] == "test"]
    trained = set(map(first_frame, range(200)))
    repeats = [first_frame(row["level"]) in trained for row in episodes]
    assert [row["repeats_layout"] for row in episodes] == repeats and any(repeats)
    assert test["overlap"] == pytest.approx(np.mean(repeats)) and "overlap" not in seen
    new = np.mean([row["return"] for row in episodes if not row["repeats_layout"]])
    assert test["new_layouts"]["mean_return"] == pytest.approx(new)
    assert gap.keys() == {"run", "update", "gap", "ci_low", "ci_high"}


@pytest.mark.parametrize(
    "option",
    [
        {"distribution_mode": "hard"},
        {"use_generated_assets": True},
        {"use_sequential_levels": True},
    ],
    ids=str,
)
def test_an_option_that_changes_the_levels_gives_no_gap_and_no_false_overlap(tmp_path, option):
    run = shutil.copytree(ROOT / "logs/zoo/coinrun", tmp_path / "run")
    report = evaluate_policy(run, episodes=2, max_steps=2, store=True, name="other", **option)
    assert report["gaps"][0]["gap"] is None and report["results"][-1]["overlap"] is None
    [row] = report_of(tmp_path, "run", "--evaluation", "other").rows
    assert row["gap"] is None and row["test"] is not None


def test_every_mean_weighs_the_games_equally():
    env = EnvConfig(env_name="maze,miner", distribution_mode="easy")
    episodes = [
        Episode("maze", n, total, 2, True, repeats_layout=n < 2)
        for n, total in enumerate([10, 10, 0, 10])
    ]
    episodes += [Episode("miner", 0, total, 4, repeats_layout=False) for total in [1, 2, 3] * 2]
    found = score(episodes, env)
    assert (found.mean_return, found.mean_length, found.win_rate) == (4.75, 3, 0.5)
    assert difference(episodes, episodes[2:]).mean == 4.75 - 3.5
    layouts = _of_layouts(episodes, env)
    assert (layouts["overlap"], layouts["new_layouts"]["mean_return"]) == (0.25, 3.5)
    assert _of_layouts(episodes[:2] + episodes[4:], env)["new_layouts"] is None


def test_scores_of_several_games_in_format_5_are_weighed_anew():
    games = {"maze": {"mean_return": 8.0}, "miner": {"mean_return": 2.0}}
    entry = {
        "mean_return": 6.0,
        "by_game": games,
        "overlap": 0.1,
        "new_layouts": {"mean_return": 3},
    }
    migrate_evaluations({"format_version": 5, "results": [entry]})
    assert (entry["mean_return"], entry["overlap"], entry["new_layouts"]) == (5, None, None)


def test_the_second_of_two_commands_does_not_replace_the_firsts_protocol(tmp_path, monkeypatch):
    def store_first(*arguments, **options):
        store(run, "x", {"mean_return": 1, "update": 1416})
        store_evaluations(*arguments, **options)

    run = shutil.copytree(ROOT / "logs/zoo/coinrun", tmp_path / "run")
    monkeypatch.setattr("train_procgen.evaluation.report.store_evaluations", store_first)
    with take_lock(run / ".lock"):  # as while it trains
        flags = "--store", "--name", "x", "--episodes", 2, "--max_steps", 2
        shown = call("evaluate", run, *flags, code=2)
    assert "episodes 1000 (now 2)" in shown.stderr and "95% interval" in shown.stdout
    assert [
        e["mean_return"] for e in read_evaluations(run, read_record(run)) if e["name"] == "x"
    ] == [1]


def test_sequential_levels_leave_their_range_so_there_is_no_gap(tmp_path):
    train(tmp_path / "run", 1, "--use_sequential_levels", "true")
    assert "sequential levels" in target_of(tmp_path / "run").no_gap


@given(st.sampled_from([0, 200, LEVEL_LIMIT - 10]), st.integers(0, 3))
def test_validation_shares_no_held_out_level_and_no_random_stream_with_a_test(num_levels, seed):
    config = EnvConfig(num_levels=num_levels)
    validated, tested = (
        [plan_episodes(levels, 50, seed) for levels in sets(config, [])]
        for sets in (validation_sets, level_sets)
    )
    assert not {task.level for task in validated[-1]} & {task.level for task in tested[-1]}
    assert not {t.seed for tasks in validated for t in tasks} & {
        t.seed for tasks in tested for t in tasks
    }
