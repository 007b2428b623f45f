"""Logs in the shapes that other programs write. The numbers are invented."""

import numpy as np
import pytest
from studies import report_of, write_run
from support import ROOT, call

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
        ("log-interval --env_name maze", [("maze", 1, 190_000, 4, None, None)], "holds 1 row"),
        ("long-seeds/maze/4711 --env_name heist", [("heist", 1, 3000, 6, None, None)], "says maze"),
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
    ],
)
def test_a_refusal_says_what_is_missing(tmp_path, case, words):
    assert words in call("graph", CASES / case, code=2, cwd=tmp_path).stderr


def test_guessed_levels_are_said_and_a_flag_settles_them(tmp_path):
    flags = (CASES / "levels-in-name", "--published", "--distribution_mode", "easy")
    assert "the levels are a guess" in report_of(tmp_path, *flags).stderr
    result = report_of(tmp_path, *flags, "--num_levels", 200)
    assert "OpenAI easy-200" in result.runs and "a guess" not in result.stderr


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
