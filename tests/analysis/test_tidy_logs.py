"""The rules by which other programs' rows become runs, and the one table that any can write."""

import os
import shlex
import shutil

import pytest
from studies import report_of
from support import ROOT, call, command, run

from train_procgen import read_logs

CASES = ROOT / "tests" / "data" / "other-logs"
LAYOUT = "method,game,seed,split,steps,return"


def scores(folder, *flags):
    rows = report_of(folder, *flags).rows
    return [(row["game"], row["steps"], row["train"], row["test"]) for row in rows]


def write(path, *lines):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(f"{line}\n" for line in lines))


def progress(path, steps, value=1):
    write(path, "eprewmean,total_timesteps", *(f"{value},{step}" for step in steps))


@pytest.mark.parametrize(
    ("case", "flags", "expected"),
    [
        (
            "rows-without-steps",
            "maze --train_column ret --steps_column frames",
            [("maze", 7, None)],
        ),
        (
            "event-step-is-a-counter",
            "maze --train_column ret --test_column held --steps_column frames",
            [("maze", 7, 4)],
        ),
        (
            "many-runs-in-one-file",
            "curves.csv --train_column ret --steps_column steps",
            [("maze", 5, None), ("miner", 6, None), ("maze", 7, None), ("miner", 8, None)],
        ),
        (
            "monitor-names-its-game",
            "runs",
            [("CartPole-v1", 100, None), ("Acrobot-v1", -100, None)],
        ),
        ("test-in-folder-name", "maze", [("maze", 9, None)]),
        ("test-in-folder-name", "maze/wide_net maze/wide_net_test", [("maze", 9, None)]),
        ("test-in-folder-name", "maze/wide_net_test", [("maze", 5, None)]),
        (
            "test-in-folder-name",
            "maze --train_log progress.csv",
            [("maze", 9, None), ("maze", 5, None)],
        ),
    ],
)
def test_files_in_the_shapes_of_public_ones(tmp_path, case, flags, expected):
    found = scores(shutil.copytree(CASES / case, tmp_path / "logs"), *shlex.split(flags))
    assert [(game, train, test) for game, _, train, test in found] == expected
    assert "frames" not in flags or found[0][1] == 655_360


@pytest.mark.parametrize(
    ("case", "flags", "words"),
    [
        ("resumed-in-two-files", "logs --group Crop=crop", "do not start at the same step"),
        ("binary-scores", "evaluations.npz --env_name maze", LAYOUT),
        ("binary-scores", ".", LAYOUT),
        ("reported-markdown", "table.md", LAYOUT),
        ("reported-markdown", "--reported table.md", "method,game,test,std,runs"),
    ],
)
def test_a_refusal_shows_the_layout_to_convert_to(tmp_path, case, flags, words):
    folder = shutil.copytree(CASES / case, tmp_path / "logs")
    assert words in call("graph", *shlex.split(flags), cwd=folder, code=2).stderr


def test_a_tidy_table_needs_no_flag_and_may_be_in_any_order(tmp_path):
    rows = [
        f"{method},{game},{seed}.0,{split},{steps},{value + seed}"
        for steps in (200, 100)
        for seed in (0, 2)
        for method, game in (("1e-3", "Big Fish"), ("B", "procgen:procgen-maze-v0"))
        for split, value in (("Train", 7), ("test", 4))
    ]
    write(tmp_path / "test-results.csv", LAYOUT.title(), *rows)
    report = report_of(tmp_path, "test-results.csv", "--env_name", "heist")
    assert report.runs == {"1e-3": 2, "B": 2} and "--env_name heist is not used" in report.stderr
    assert scores(tmp_path, "test-results.csv") == [("bigfish", 200, 8, 5), ("maze", 200, 8, 5)]
    assert set(read_logs(tmp_path / "test-results.csv").seed) == {0, 2}


@pytest.mark.parametrize(
    ("rows", "words"),
    [
        (["A,maze,0,valid,1,1"], "line 2: split must be train or test"),
        (["A,maze,0,test,1,1", ",maze,0,test,2,1"], "line 3: method must have a value"),
        (["A,maze,0,test,1,1", "A,maze,0,test,1,2"], "line 3: step 1 is logged twice"),
        (["A,maze,0,test,1,1", "A,maze,1,test,5,2"], "do not start at the same step"),
    ],
)
def test_a_tidy_table_that_is_ambiguous_is_refused(tmp_path, rows, words):
    write(tmp_path / "all.csv", LAYOUT, *rows)
    assert words in call("graph", "all.csv", cwd=tmp_path, code=2).stderr


def test_a_return_without_steps_belongs_to_the_last_step_before_it(tmp_path):
    rows = ["1,,", "5,100,", ",,2", "7,900000,", ",,4"]
    write(tmp_path / "maze.csv", "eprewmean,total_timesteps,eval_eprewmean", *rows)
    assert scores(tmp_path, "maze.csv") == [("maze", 900_000, 7, 4)]
    assert read_logs(tmp_path / "maze.csv").steps.tolist() == [100, 100, 900_000, 900_000]


def test_a_monitor_file_takes_the_columns_that_flags_name(tmp_path):
    head = '#{"t_start": 1.0, "env_id": "procgen-maze-v0"}'
    write(tmp_path / "a/monitor.csv", head, "r,l,t,raw,frames", "1,5,1,3,20", "1,5,2,3,40")
    flags = "--train_column", "raw", "--steps_column", "frames"
    assert scores(tmp_path, "a", *flags) == [("maze", 40, 3, None)]


@pytest.mark.parametrize("name", ["eval/a/log.csv", "wideTest/log.csv", "my.test-train.csv"])
def test_a_name_that_says_test_is_never_a_training_log_unasked(tmp_path, name):
    progress(tmp_path / "maze" / "latest_contest" / "log.csv", [100], 9)
    progress(tmp_path / "maze" / name, [100], 5)
    assert scores(tmp_path, "maze") == [("maze", 100, 9, None)]


def test_seeds_that_log_each_episode_need_not_start_at_exactly_one_step(tmp_path):
    progress(tmp_path / "maze/seed0/log.csv", [20, 90, 120, 300])
    progress(tmp_path / "maze/seed1/log.csv", [55, 70, 210, 300])
    assert [*report_of(tmp_path, "maze").runs.values()] == [2]
    progress(tmp_path / "maze/seed2/log.csv", [280, 330, 410])
    assert "do not start at the same step" in call("graph", "maze", cwd=tmp_path, code=2).stderr


def test_the_last_row_of_a_tidy_table_counts_without_a_line_end(tmp_path):
    rows = (f"A,maze,{seed},{value},1000" for seed, value in enumerate([2, 4, 9]))
    (tmp_path / "all.csv").write_text("\n".join(["method,game,seed,return,steps", *rows]))
    assert scores(tmp_path, "all.csv") == [("maze", 1000, 5, None)]


def test_a_column_that_a_flag_names_is_never_mixed_with_another(tmp_path):
    write(tmp_path / "maze/seed0/a.csv", "steps,return,mine", "100,9,3")
    write(tmp_path / "maze/seed1/a.csv", "steps,return", "100,9")
    assert scores(tmp_path, "maze") == [("maze", 100, 9, None)]
    assert scores(tmp_path, "maze", "--train_column", "mine") == [("maze", 100, 3, None)]


def test_the_splits_of_a_run_may_be_in_two_tidy_files(tmp_path):
    for split, value in (("train", 9), ("test", 4)):
        write(tmp_path / split / "results.csv", LAYOUT, f"A,maze,0,{split},100,{value}")
    assert scores(tmp_path, ".") == [("maze", 100, 9, 4)]


def test_a_pause_in_one_log_does_not_hide_that_another_starts_late(tmp_path):
    progress(tmp_path / "maze/seed0/log.csv", [*range(10, 100, 10), *range(800, 900, 10)])
    progress(tmp_path / "maze/seed1/log.csv", range(600, 900, 10))
    assert "do not start at the same step" in call("graph", "maze", cwd=tmp_path, code=2).stderr


@pytest.mark.process
def test_a_methods_name_need_not_be_one_that_the_locale_can_spell(tmp_path):
    (tmp_path / "all.csv").write_text(f"{LAYOUT}\nZoë,maze,0,test,100,4\n", "utf-8")
    ascii_only = os.environ | {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    run(command("graph", "all.csv", "--markdown", "t.md"), cwd=tmp_path, env=ascii_only)
    assert "| Zoë |" in (tmp_path / "t.md").read_text("utf-8")
