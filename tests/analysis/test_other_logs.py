"""Logs in the shapes that other programs write. The numbers are invented."""

import re
import shlex
import shutil

import numpy as np
import pytest
from studies import report_of, write_run
from support import ROOT, STORED_RUN, call
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.summary.writer.record_writer import RecordWriter

from train_procgen import read_logs

CASES = ROOT / "tests" / "data" / "other-logs"
COLUMNS = (
    "--train_column episode_reward_mean --train_column mean_episode_rewards --steps_column "
    "timesteps --steps_column timesteps_total --test_column evaluation/episode_reward_mean"
)


@pytest.mark.parametrize(
    ("case", "expected", "words"),
    [
        ("train-test-files", [("maze", 2, 20_000, 9, 4, 5)], ""),
        ("eval-only --env_name maze", [("maze", 1, 4000, None, 5, None)], ""),
        ("one-column --steps_per_row 1000", [("maze", 1, 12_000, 3.75, None, None)], ""),
        (
            f"other-names {COLUMNS}",
            [("heist", 1, 12_000, 3.75, 1.875, 1.875), ("maze", 1, 12_000, 3.75, None, None)],
            "",
        ),
        ("long-seeds --group PPO=maze", [("maze", 2, 3000, 7, None, None)], ""),
        ("log-interval --env_name maze", [("maze", 1, 190_000, 4, None, None)], ""),
        ("long-seeds/maze/4711 --env_name heist", [("heist", 1, 3000, 6, None, None)], "says maze"),
        ("leftover-log --train_log train.csv", [("maze", 1, 20_000, 9, 4, 5)], "progress.csv"),
        ("test-in-name", [("maze", 1, 20_000, 9, 4, 5)], "Give --test_log test-plainbg.csv"),
        ("test-in-name --test_log test-plainbg.csv", [("maze", 1, 20_000, 9, 2, 7)], ""),
        (
            "sparse-rows --test_column held_out --steps_column frames",
            [("maze", 1, 24_000_000, None, 6, None)],
            "",
        ),
        ("unknown-column --test_column final_eprewmean", [("maze", 1, 20_000, 9, 3, 6)], ""),
        ("unknown-column --test_column eprewmean", [("maze", 1, 20_000, 9, None, None)], ""),
        (
            "comment-header --steps_column frames --train_column fit:return --test_column "
            "unseen:return",
            [("maze", 1, 20_000, 8, 3, 5)],
            "",
        ),
        (
            "tensorboard --train_column rollout/ep_rew_mean",
            [("maze", 1, 40_000, 6, None, None)],
            "",
        ),
    ],
)
def test_they_are_read(tmp_path, case, expected, words):
    name, *flags = case.split()
    result = report_of(tmp_path, CASES / name, *flags)
    names = ("game", "runs", "steps", "train", "test", "gap")
    assert [tuple(map(row.get, names)) for row in result.rows] == expected
    assert words in result.stderr


@pytest.mark.parametrize(
    ("case", "words"),
    [
        ("repeated-column", "2 columns named eprewmean"),
        ("one-column", "it has no column of steps"),
        ("other-names", "Its columns are timesteps, wall_time, mean_episode_rewards"),
        ("eval-only", "give --env_name"),
        ("leftover-log", "Give --train_log progress.csv or --train_log train.csv"),
        ("unknown-column --test_column final_eprewman", "did you mean final_eprewmean"),
        ("unknown-column --steps_column frames", "no log of another program has that column"),
        ("comment-header", "Its columns are row, frames, fit:return, unseen:return"),
        ("tensorboard", "Its columns are rollout/ep_rew_mean"),
        ("test-in-name/maze/run_1/test-plainbg.csv", "it may be a test log"),
    ],
)
def test_a_refusal_says_what_is_missing(tmp_path, case, words):
    name, *flags = case.split()
    assert words in call("graph", CASES / name, *flags, code=2, cwd=tmp_path).stderr


def test_others_results_are_not_set_beside_logs_of_unknown_levels(tmp_path):
    logs = (CASES / "levels-in-name", "--distribution_mode", "easy")
    result = report_of(tmp_path, *logs, "--published")
    assert "give --distribution_mode and --num_levels" in result.stderr
    assert not any("OpenAI" in group for group in result.runs)
    refusal = call("graph", *logs, "--reported", "PPG", code=2, cwd=tmp_path).stderr
    assert "not known to be of that experiment" in refusal
    for levels in (["--num_levels", 200], ["--restrict_training_set"]):
        assert "OpenAI easy-200" in report_of(tmp_path, *logs, "--published", *levels).runs


def test_a_copy_of_a_log_is_not_a_seed(tmp_path):
    text = "eprewmean,total_timesteps\n" + "".join(f"{n / 2},{n}\n" for n in range(1, 13))
    for name in ("maze-run1", "maze-run2"):
        (tmp_path / f"{name}.csv").write_text(text)
    result = report_of(tmp_path, ".")
    assert list(result.runs.values()) == [1] and "a copy of maze-run1" in result.stderr


def test_a_long_legend_is_whole_and_beneath_the_curves(tmp_path, figures):
    result = report_of(tmp_path, CASES / "legend", "--env_name", "maze")
    assert len(result.runs) == 12 and "steps_80000000_level_count_20" in result.runs
    assert result.stderr.count("warning") == 1
    [figure] = figures
    figure.draw_without_rendering()
    legend = figure.legends[0].get_window_extent()
    assert figure.bbox.contains(*legend.min) and figure.bbox.contains(*legend.max)
    assert legend.y1 <= figure.axes[0].get_tightbbox().y0


def test_read_logs(tmp_path, capsys):
    write_run(tmp_path / "a", [1, 2], [3, "nan"], columns={"loss/x": [5, 6]}, label="A", seed=4)
    logs = read_logs([tmp_path, CASES / "one-column"], steps_per_row=10)
    assert "one learner is assumed" in capsys.readouterr().err
    ours = logs[logs.group == "A"]
    assert ours[["game", "seed", "split", "steps"]].to_numpy().tolist() == [
        ["maze", 4, split, steps] for split in ("train", "test") for steps in (16384, 32768)
    ]
    np.testing.assert_array_equal(ours.eprewmean, [1, 2, 3, np.nan])
    np.testing.assert_array_equal(ours["loss/x"], [5, 6, np.nan, np.nan])
    assert logs[logs.group != "A"].steps.tolist() == list(range(10, 130, 10))
    with pytest.raises(ValueError, match="Name the steps with steps_column"):
        read_logs(CASES / "one-column")


@pytest.mark.parametrize(
    ("header", "flags"),
    [("eval_eprewmean,x", []), ("test_reward,eprewmean", ["--test_column", "test_reward"])],
)
def test_a_test_log_with_a_column_of_its_own(tmp_path, header, flags):
    (tmp_path / "train.csv").write_text("total_timesteps,eprewmean\n1,5\n")
    (tmp_path / "test.csv").write_text(f"total_timesteps,{header}\n1,3,9\n")
    [row] = report_of(tmp_path, ".", "--env_name", "maze", *flags).rows
    assert (row["train"], row["test"], row["gap"]) == (5, 3, 2)


def write_log(path, value, column="eprewmean"):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"total_timesteps,{column}\n1,{value}\n")


def scores(folder, *flags):
    found = report_of(folder, ".", "--env_name", "maze", *flags).rows
    return [(row["runs"], row["train"], row["test"]) for row in found]


def test_the_case_of_a_splits_name_does_not_matter(tmp_path):
    write_log(tmp_path / "Train.csv", 9)
    write_log(tmp_path / "Test.csv", 4)
    assert scores(tmp_path) == [(1, 9, 4)]


@pytest.mark.parametrize(
    ("train", "test"),
    [("ppo.csv", "ppo_eval.csv"), ("train/progress.csv", "test/progress.csv")],
)
def test_a_split_in_doubt_is_passed_over_and_the_printed_flags_settle_it(tmp_path, train, test):
    write_log(tmp_path / train, 9)
    write_log(tmp_path / test, 4)
    result = report_of(tmp_path, ".", "--env_name", "maze")
    assert [(row["train"], row["test"]) for row in result.rows] == [(9, None)]
    flags = re.findall(r"--\w+_log '[^']+'", result.stderr)
    assert scores(tmp_path, *shlex.split(" ".join(flags))) == [(1, 9, 4)]


def test_of_several_ranks_logs_none_is_taken_for_the_test_workers(tmp_path):
    for name, value in (("progress", 9), ("progress-rank001", 8), ("progress-rank003", 4)):
        write_log(tmp_path / f"{name}.csv", value)
    assert "or --test_log progress-rank003.csv" in call("graph", ".", code=2, cwd=tmp_path).stderr
    assert (1, 9, 4) in scores(tmp_path, "--test_log", "progress-rank003.csv")


def test_a_named_column_is_never_replaced_by_the_default(tmp_path):
    write_log(tmp_path / "run1" / "progress.csv", 3, "final")
    write_log(tmp_path / "run2" / "progress.csv", 6, "eval_eprewmean")
    assert scores(tmp_path, "--test_column", "final") == [(1, None, 3)]


def test_seeds_in_doubt_are_apart_and_the_printed_flag_joins_them(tmp_path):
    result = report_of(tmp_path, CASES / "seed-names")
    assert sorted(row["train"] for row in result.rows) == [5, 6, 8, 9]
    flags = shlex.split(" ".join(re.findall(r"--group .*", result.stdout)))
    joined = report_of(tmp_path, CASES / "seed-names", *flags)
    assert [(row["runs"], row["train"]) for row in joined.rows] == [(2, 7), (2, 7)]


def test_monitor_files_are_one_run_in_the_order_of_time(tmp_path):
    [row] = report_of(tmp_path, CASES / "monitor", "--env_name", "CartPole-v1").rows
    # The median episode has 140 steps. The last 1,400 steps are seven episodes that return 200.
    assert (row["runs"], row["steps"], row["train"]) == (1, 3110, 200)
    logs = read_logs(CASES / "monitor", env_name="CartPole-v1")
    assert logs.steps[:4].tolist() == [20, 45, 80, 120] and logs.r[:4].tolist() == [20, 25, 35, 40]

    folder = shutil.copytree(CASES / "monitor" / "run", tmp_path / "run")
    later = folder / "1.monitor.csv"
    later.write_text(later.read_text().replace("1700000000", "1700009000"))
    assert "its own folder" in call("graph", "run", code=2, cwd=tmp_path).stderr
    write_log(folder / "progress.csv", 7)
    later.unlink()
    assert scores(tmp_path) == [(1, 7, None)]


def write_events(path, scalars):
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("wb") as file:
        for step, tag, value in scalars:
            event = Event(step=step, summary={"value": [{"tag": tag, "simple_value": value}]})
            RecordWriter(file).write(event.SerializeToString())


def test_events_of_each_episode_are_scored_over_a_span_of_steps(tmp_path):
    """As CleanRL writes them. The last ten episodes alone would score 9."""
    episodes = [(step, "charts/r", 1) for step in range(1000, 900_001, 1000)]
    episodes += [(step, "charts/r", 3) for step in range(901_000, 980_001, 1000)]
    episodes += [(1_000_000, "charts/r", 9)] * 20
    write_events(tmp_path / "events.out.tfevents.1", episodes[:500])
    write_events(resumed := tmp_path / "events.out.tfevents.2", episodes[500:])
    resumed.write_bytes(resumed.read_bytes() + b"\x20\0\0\0\0\0\0\0half of an event")
    assert scores(tmp_path, "--train_column", "charts/r") == [(1, (80 * 3 + 20 * 9) / 100, None)]

    write_events(tmp_path / "events.out.tfevents.3", episodes[:5])
    refusal = call("graph", ".", "--train_column", "charts/r", code=2, cwd=tmp_path).stderr
    assert "log the same steps" in refusal


def test_baselines_events_count_updates_and_hold_the_steps(tmp_path):
    for folder, value in (("tb", 9), ("tb-rank003", 4)):
        scalars = [(1, "eprewmean", value), (1, "misc/total_timesteps", 16384)]
        write_events(tmp_path / folder / "events.out.tfevents.1", scalars)
    [row] = report_of(tmp_path, ".", "--env_name", "maze").rows
    assert (row["steps"], row["train"], row["test"]) == (16384, 9, 4)


def test_tensorflows_events_have_the_numbers_of_the_csv_log():
    columns = ["steps", "loss/policy_entropy"]
    events = read_logs(
        STORED_RUN / "tensorboard" / "train", env_name="maze", train_column=columns[1]
    )
    logged = read_logs(STORED_RUN).query("split == 'train'")
    np.testing.assert_array_equal(events[columns], logged[columns].astype(np.float32))
