"""Which runs are seeds of one experiment, for graph and evaluate alike."""

import json
import shutil

import gymnasium
import pytest
from studies import BATCH, new_run, report_of, write_run
from support import call, needs_procgen, train

from train_procgen import learn
from train_procgen.analysis.frame import ROLLOUTS, TRAIN, Description, make_rows
from train_procgen.analysis.groups import group_runs
from train_procgen.envs.factory import describe_origin
from train_procgen.settings.identity import Setup, describe_weights


def learned(folder, name="CartPole-v1", wrappers=(), **options):
    env = gymnasium.make_vec(name, 2, vectorization_mode="sync", wrappers=wrappers)
    settings = {"nsteps": 8, "nminibatches": 1, "noptepochs": 1, "seed": 0} | options
    learn(network="mlp", env=env, total_timesteps=16, log_dir=folder, **settings)
    (folder / "progress.csv").write_text("eprewmean,misc/global_timesteps\n1,16\n")


def test_runs_of_learn_are_told_apart_by_environment_wrapper_and_schedule(tmp_path):
    clipped = [lambda env: gymnasium.wrappers.ClipReward(env, 0, 0.5)]
    learned(tmp_path / "plain")
    learned(tmp_path / "acrobot", "Acrobot-v1", seed=1)
    learned(tmp_path / "wrapped", wrappers=clipped)
    learned(tmp_path / "scheduled", lr=lambda left: 3e-4 * left, seed=2)
    result = report_of(tmp_path, ".")
    assert [(row["game"], row["runs"]) for row in result.rows] == [
        ("Acrobot-v1", 1),
        *[("CartPole-v1", 1)] * 3,
    ]
    assert "wrappers ClipReward" in result.runs and "taken for seeds" not in result.stderr

    learned(tmp_path / "wrapped-1", wrappers=clipped, seed=1)
    assert "their wrappers' arguments are not recorded" in report_of(tmp_path, ".").stderr


def test_an_environments_options_count_and_its_plumbing_does_not():
    def described(mode, count=2, **options):
        return describe_origin(gymnasium.make_vec("CartPole-v1", count, mode, **options))

    assert described("sync") == described("sync", 4) == described("vector_entry_point")
    assert described("sync", max_episode_steps=20) != described("sync")
    assert described("sync", sutton_barto_reward=True) != described("sync")


def test_older_runs_of_learn_get_a_warning(tmp_path):
    for seed in range(2):
        record = write_run(tmp_path / str(seed), seed=seed) / "config.json"
        content = json.loads(record.read_text())
        del content["settings"]["env_name"]
        record.write_text(json.dumps(content))
    assert "their environments are not recorded" in report_of(tmp_path, ".").stderr


def test_an_extended_schedule_is_another_experiment_and_an_extended_constant_is_not(tmp_path):
    extended = [{"global_timesteps": BATCH}, {"from_update": 1}]
    for schedule in ("linear", "constant"):
        write_run(tmp_path / f"{schedule}-whole", [1, 2], lr_schedule=schedule)
        write_run(tmp_path / schedule, [1, 2], lr_schedule=schedule, seed=1, launches=extended)
    assert report_of(tmp_path, ".").runs == {
        "lr_schedule constant, schedule_steps none": 2,
        f"lr_schedule linear, schedule_steps {BATCH} then {2 * BATCH}": 1,
        f"lr_schedule linear, schedule_steps {2 * BATCH}": 1,
    }


def test_a_backup_and_an_odd_file_change_nothing(tmp_path):
    run = write_run(tmp_path / "run", [1, 3])
    write_run(tmp_path / "other", [5, 7], seed=1)
    log = shutil.copytree(run, tmp_path / "a backup") / "progress.csv"
    log.write_text("".join(log.read_text().splitlines(keepends=True)[:2]))
    shutil.copy(run / "progress.csv", run / "progress (copy).csv")
    (tmp_path / "maze.csv").write_text("eprewmean,total_timesteps\nten,1\n2,2\n")
    result = report_of(tmp_path, ".")
    assert [(row["runs"], row["train"]) for row in result.rows] == [(2, 4)]
    for words in ("leaving out a backup", "progress (copy).csv", "line 2: eprewmean is 'ten'"):
        assert words in result.stderr


@pytest.mark.usefixtures("figures")
def test_labels_name_groups_but_do_not_join_other_settings(tmp_path):
    for seed, (label, lr) in enumerate([("A", 1e-3), ("A", 1e-3), ("A", 1e-4), ("_B", 1e-3)]):
        write_run(tmp_path / f"run{seed}", seed=seed, label=label, lr=lr)
    result = report_of(tmp_path, ".")
    assert result.runs == {"A, lr 0.001": 2, "A, lr 0.0001": 1, "_B": 1} and "_B" in result.curves
    joined = report_of(tmp_path, ".", "--group", "last=run3", "--group", "the rest=r*n")
    assert list(joined.runs.items()) == [("last", 1), ("the rest", 3)]
    assert "the runs of the rest differ in lr" in joined.stderr


@needs_procgen
@pytest.mark.learning
def test_seeds_that_are_fine_tuned_from_their_own_runs_are_one_group_for_both(tmp_path):
    first = train(tmp_path / "first-0", 1) and tmp_path / "first-0"
    train(tmp_path / "first-1", 1, "--seed", 8)
    train(tmp_path / "first-2", 1, "--seed", 9, "--lr", 0.01)
    for seed in range(3):
        folder = tmp_path / "tuned" / str(seed)
        train(folder, 1, "--seed", seed, "--load_path", first.with_name(f"first-{seed}"))
        (folder / "progress.csv").write_text("eprewmean,misc/global_timesteps\n1,32\n")
    shutil.copytree(tmp_path / "tuned" / "0", tmp_path / "tuned" / "copy")
    assert report_of(tmp_path, "tuned").runs == {
        "started from the same game at update 1 (lr 0.0005)": 2,
        "started from the same game at update 1 (lr 0.01)": 1,
    }
    flags = ("--episodes", 1, "--max_steps", 2, "--json", "out.json")
    assert "leaving out tuned/copy" in call("evaluate", "tuned", *flags, cwd=tmp_path).stderr
    summaries = json.loads((tmp_path / "out.json").read_text())["summaries"]
    assert [each["runs"] for each in summaries] == [["tuned/0", "tuned/1"]] * 4


def test_one_games_weights_fine_tuned_on_it_and_on_others_are_one_method(tmp_path):
    parent = new_run("--env_name maze --seed 0")
    for game in ("maze", "miner"):
        origin = {"started_from": describe_weights(parent, 2)}
        write_run(tmp_path / game, env_name=game, label="Tuned", load_path="a", origin=origin)
    assert [row["group"] for row in report_of(tmp_path, ".").rows] == ["Tuned"] * 2


def test_a_named_group_leaves_openais_runs_alone(tmp_path):
    write_run(tmp_path / "run", [1] * 99)
    result = report_of(tmp_path, ".", "--published", "--group", "Mine=run")
    assert result.runs == {"Mine": 1, "OpenAI easy-200": 3}


@needs_procgen
def test_a_complete_run_takes_a_new_label(tmp_path):
    train(tmp_path / "a", 1)
    copy = shutil.copytree(tmp_path / "a", tmp_path / "b")
    call("train", "--resume", "--log_dir", copy, "--label", "New")
    assert json.loads((copy / "config.json").read_text())["settings"]["label"] == "New"
    result = call("evaluate", tmp_path, "--episodes", 1, "--max_steps", 2)
    assert "leaving out" not in result.stderr


def test_settings_per_game_are_one_column_unless_a_game_has_two_setups(tmp_path):
    for game, lr in (("maze", 1e-3), ("miner", 1e-4)):
        write_run(tmp_path / game, env_name=game, label="A", lr=lr)
    result = report_of(tmp_path, ".")
    assert [row["group"] for row in result.rows] == ["A", "A"]
    assert "The settings of A differ by game in lr." in result.caption

    write_run(tmp_path / "hard", env_name="heist", label="A", distribution_mode="hard")
    assert list(report_of(tmp_path, ".").runs) == [
        "A, distribution_mode hard",
        "A, distribution_mode easy",
    ]
    write_run(tmp_path / "other", env_name="maze", label="A", lr=1e-4, seed=1)
    assert list(report_of(tmp_path, "maze", "miner", "other").runs) == [
        "A, lr 0.001",
        "A, lr 0.0001",
    ]


def test_versions_of_a_method_are_named_and_never_joined_across_games():
    def run(game, version):
        setup = Setup(
            {"algorithm": "ppo2", "addon": ["rad:RAD"]}, {"rad:RAD": version} if version else {}
        )
        return Description(setup, game, 0, "RAD", name=f"{game}-{version}", kind="own")

    rows = make_rows([1], [1], [1], split=TRAIN, source=ROLLOUTS)
    runs = [run("maze", "3fa9c2d1"), run("miner", "77aa01b2"), run("heist", None)]
    assert list(group_runs(dict.fromkeys(runs, rows), ())) == [
        f"RAD, rad:RAD version {version}" for version in ("3fa9c2d1", "77aa01b2", "unknown")
    ]


def test_the_defaults_are_called_ppo(tmp_path):
    write_run(tmp_path / "a")
    assert list(report_of(tmp_path, ".").runs) == ["PPO"]
    write_run(tmp_path / "b", algorithm="daac")
    write_run(tmp_path / "c", regularizer="l2")
    assert list(report_of(tmp_path, ".").runs) == ["PPO", "DAAC", "regularizer l2"]
    assert list(report_of(tmp_path, "c").runs) == ["PPO, regularizer l2"]
