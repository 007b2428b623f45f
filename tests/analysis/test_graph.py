"""Learning curves: the logs that are read, the arithmetic, and the figure."""

import json
import shutil

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pandas import Series
from PIL import Image
from studies import report_of
from support import ROOT, SCRIPT, STORED_RUN, call, rows, run, without_tensorflow

from train_procgen import read_logs
from train_procgen.analysis.formats import read_table
from train_procgen.analysis.frame import ROLLOUTS, TRAIN, make_rows
from train_procgen.analysis.log_file import Columns, rows_of_logs
from train_procgen.analysis.plots import over_seeds, smoothed
from train_procgen.analysis.statistics import interquartile_mean, mean_over_games
from train_procgen.errors import UsageError

HEADER = "eplenmean,eprewmean,misc/nupdates,misc/total_timesteps\n"


def log_text(returns):
    return HEADER + "".join(f"80.5,{r},{n}.0,{n * 16384}.0\n" for n, r in enumerate(returns, 1))


def write_log(path, returns):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(log_text(returns))


@pytest.fixture
def table(tmp_path):
    """Run graph with these flags, and return all rows of its JSON."""
    return lambda *flags: report_of(tmp_path, *flags).json["rows"]


@pytest.mark.parametrize(
    ("flags", "means", "iqms"),
    [
        (["--max_steps", 122 * 16384], (0.205, 0.142), (0.124, 0.090)),
        ([], (0.600, 0.355), (0.627, 0.351)),
        (["--distribution_mode", "hard"], (0.512, 0.275), (0.520, 0.245)),
    ],
)
def test_openais_known_answers(table, flags, means, iqms):
    *games, mean, iqm = table("--restrict_training_set", "--normalize_and_reduce", *flags)
    assert len(games) == 16 and mean["runs"] == 48
    for row, expected in ((mean, means), (iqm, iqms)):
        assert (row["train"], row["test"]) == pytest.approx(expected, abs=5e-4)
        assert row["train"] - 0.05 < row["train_low"] < row["train"] < row["train_high"]
    assert mean["gap"] == pytest.approx(mean["train"] - mean["test"])


def test_games_weigh_the_same_and_are_resampled_apart(table, tmp_path):
    games = np.array([0.0]), np.array([1.0, 1, 1])
    assert mean_over_games(*games) == interquartile_mean(*games) == 0.5
    for seed in range(3):
        write_log(tmp_path / f"easy-all-run{seed}" / "progress-maze.csv", [5])
        write_log(tmp_path / f"easy-all-run{seed}" / "progress-coinrun.csv", [10])
    mean = table(".")[-2]  # pooled resampling would give these identical runs a wide interval
    assert (mean["train_low"], mean["train"], mean["train_high"]) == (0.5, 0.5, 0.5)


def test_openais_layout_names_game_mode_and_learners(table, tmp_path):
    for seed in range(2):
        folder = tmp_path / f"hard-500-run{seed}"
        write_log(folder / "progress-maze-train.csv", [99, 99, 99, *[7 + seed] * 10])
        write_log(folder / "progress-maze-test.csv", ["nan"] * 12 + [4])
    ours, mean, _, theirs, *_ = table(".", "--published")
    assert (ours["group"], ours["game"], ours["runs"]) == ("hard-500", "maze", 2)
    assert (ours["train"], ours["train_low"], ours["test"], ours["gap"]) == (7.5, 7, 4, 3.5)
    assert ours["steps"] == theirs["steps"] == 13 * 16384 * 4
    assert (theirs["group"], mean["train"]) == ("OpenAI hard-500", pytest.approx(3.5 / 6))


@pytest.mark.usefixtures("figures")
def test_baselines_logs_among_other_files(tmp_path):
    write_log(tmp_path / "=$x^$" / "seed1" / "progress.csv", [1, 2, 3])
    write_log(tmp_path / "=$x^$" / "seed1" / "progress-rank003.csv", [1, 1, 1])
    write_log(tmp_path / "=$x^$" / "seed2" / "progress.csv", [3, 4])
    (tmp_path / "empty.csv").touch()
    (tmp_path / "shopping.csv").write_text("milk,2\n")

    def refusal(*flags):
        return call("graph", ".", *flags, code=2, cwd=tmp_path).stderr

    assert "give --env_name" in refusal()
    flags = ("--env_name", "heist", "--learners", 3, "--distribution_mode", "extreme")
    shutil.copy(tmp_path / "=$x^$" / "seed1" / "progress-rank003.csv", tmp_path / "=$x^$" / "seed2")
    result = report_of(tmp_path, ".", "=$x^$", *flags, "--csv", "t.csv")
    [row] = result.json["rows"]
    assert (row["runs"], row["steps"], row["train"], row["test"]) == (2, 2 * 3 * 16384, 2.5, 1)
    assert rows(tmp_path / "t.csv")[0]["group"] == "'=$x^$"
    for words in ("empty.csv: it is empty", "shopping.csv", "seed2 ends at"):
        assert words in result.stderr
    assert "in easy or hard mode" in refusal(*flags, "--normalize_and_reduce")
    assert "it is a log" in refusal(*flags, "--csv", "=$x^$/seed1/progress-rank003.csv")


@pytest.mark.usefixtures("figures")
def test_our_runs_are_grouped_and_named_by_their_difference(tmp_path):
    changes = {"a": {}, "b": {"seed": 8, "save_interval": 1}, "c": {"lr": 0.001}}
    for name, change in changes.items():
        record = shutil.copytree(STORED_RUN, tmp_path / "logs" / name) / "config.json"
        content = json.loads(record.read_text())
        record.write_text(
            json.dumps(content | {"settings": content["settings"] | {"load_path": None} | change})
        )
        for log, score in (("progress.csv", 3), ("progress-test.csv", 2)):
            text = f"eprewmean,misc/global_timesteps,misc/total_timesteps\n{score},64,32\n"
            (record.parent / log).write_text(text)
    write_log(tmp_path / "logs" / "a" / "set-aside-1" / "progress.csv", [50])
    result = report_of(tmp_path, "logs")
    assert [(r["group"], r["runs"], r["steps"], r["gap"]) for r in result.rows] == [
        ("lr 0.0005", 2, 64, 1),
        ("lr 0.001", 1, 64, 1),
    ]
    assert "lr 0.001" in result.curves


def test_only_numbered_runs_are_seeds(table, tmp_path):
    names = (
        "a/ppo-maze",
        "a/drac-maze",
        "levels/200/progress",
        "levels/500/progress",
        "b/0/progress",
    )
    for name in (*names, "b/1/progress", "b/1/progress_test"):
        write_log(tmp_path / f"{name}.csv", [1])
    found = {row["group"]: (row["runs"], row["test"]) for row in table(".", "--env_name", "maze")}
    alone = dict.fromkeys(("a/ppo", "a/drac", "levels/200", "levels/500"), (1, None))
    assert found == alone | {"b": (2, 1)}


def test_a_test_log_that_stopped_long_ago_gives_no_gap(table, tmp_path):
    write_log(tmp_path / "progress.csv", [5] * 30)
    write_log(tmp_path / "progress-test.csv", [1] * 20)
    [row] = table(".", "--env_name", "maze")
    assert (row["train"], row["test"], row["gap"]) == (5, None, None)


def test_under_level_replay_the_evaluated_return_is_the_training_return(table, tmp_path):
    record = shutil.copytree(STORED_RUN, tmp_path / "run") / "config.json"
    record.write_text(record.read_text().replace('"nsteps"', '"curriculum": "plr", "nsteps"'))
    log, text = tmp_path / "run" / "progress.csv", "eprewmean,{},misc/global_timesteps\n9,3,32\n"
    log.write_text(text.format("eval_train_eprewmean"))
    assert table("run")[0]["train"] == 3


def test_sequential_levels_are_neither_normalized_nor_set_beside_openais(table, tmp_path):
    record = shutil.copytree(STORED_RUN, tmp_path / "run") / "config.json"
    record.write_text(
        record.read_text().replace('sequential_levels": false', 'sequential_levels": true')
    )
    (tmp_path / "run" / "progress.csv").write_text("eprewmean,misc/global_timesteps\n30,32\n")
    assert [row["measure"] for row in table("run", "--published")] == ["return"]


def curve_of(path):
    found = rows_of_logs({TRAIN: read_table([path], Columns())[0]}, column=None, prefer_test=False)
    return found[found.split == TRAIN]


def test_runs_that_have_no_return_yet(tmp_path):
    write_log(tmp_path / "maze-new.csv", [])
    write_log(tmp_path / "maze-young.csv", ["nan"])
    assert call("graph", ".", code=2, cwd=tmp_path).stderr.count("logged no return yet") == 2
    with_a_column = call("graph", ".", "--column", "eplenmean", code=2, cwd=tmp_path)
    assert "there is no final score" in with_a_column.stderr
    assert read_logs(tmp_path).eplenmean.tolist() == [80.5]


RETURNS = [1.5, "nan", -2.25, 4]
TEXT = log_text(RETURNS)


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + TEXT.replace("\n", "\r\n").rstrip(),
        TEXT.replace(",", ";").replace(".", ","),
        TEXT.replace(",", "\t").replace("nan", ""),
        TEXT.replace("1.5", '"1,5"').replace(".0", "").replace("nan", "#NUM!"),
        "my run,,\n\n" + TEXT.replace("\n", ",,\n") + ",,,,,\n",
        TEXT.replace("timesteps\n", "timesteps,eval_eprewmean\n") + "80.5,nan,5,81920,7\n",
        TEXT.replace("misc/", ""),
        "# " + TEXT,
        "# a note, eprewmean\n" + TEXT,
        TEXT.replace(".0\n", ".0,\n"),
        TEXT + TEXT.splitlines()[-1] + "\n",
        TEXT + '80.5,"7',
        TEXT + "\0" * 9,
        HEADER + "".join(reversed(TEXT.splitlines(keepends=True)[1:])),
    ],
)
def test_a_log_that_was_saved_again_reads_the_same(tmp_path, text):
    (tmp_path / "log.csv").write_bytes(text.encode())
    curve = curve_of(tmp_path / "log.csv")
    assert curve.value.tolist() == [1.5, -2.25, 4]
    assert curve.steps.tolist() == [16384, 49152, 65536]


@given(st.integers(0, len("80.5,7.125,5.0,81920")))
def test_a_half_written_row_is_whole_or_left_out(tmp_path_factory, cut):
    path, row = tmp_path_factory.getbasetemp() / "cut.csv", "80.5,7.125,5.0,81920"
    path.write_text(TEXT + row[:cut])
    assert curve_of(path).value.iloc[-1] == (7.125 if cut == len(row) else 4)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (TEXT.replace("16384.0", '"16,384"'), "line 2: total_timesteps is '16,384'"),
        (TEXT.replace("1.5", "1.690.000.057"), "line 2: eprewmean is '1.690.000.057'"),
        (TEXT.replace("16384.0", "16.000"), "line 2: total_timesteps is '16.000'"),
        (TEXT.replace("1.5", "1,5"), "line 2: it has 5 cells"),
        ("# a note\n\n" + TEXT.replace("-2.25", "inf"), "line 6: eprewmean is 'inf'"),
        (TEXT.replace("80.5,1.5", '"80\n.5",1.5'), "spans several lines"),
        (TEXT + "1,9,1,16384\n", "line 6: step 16384 is logged twice"),
    ],
)
def test_an_ambiguous_log_names_the_line(tmp_path, text, words):
    (tmp_path / "log.csv").write_text(text)
    with pytest.raises(UsageError, match=words):
        read_table([tmp_path / "log.csv"], Columns())


def test_smoothing_counts_updates_and_the_mean_ends_with_the_shortest_run():
    updates = np.array([1, 2, 3, 12])
    long = make_rows(10 * updates, updates, [1, 2, 6, 10], split=TRAIN, source=ROLLOUTS)
    assert smoothed(long, 10).tolist() == [1, 1.5, 3, 8]
    band = over_seeds([smoothed(long, 1), Series([3.0, 0], [10, 30])])
    assert (band.steps.tolist(), band.mean.tolist()) == ([10, 20, 30], [2, 1.75, 3])
    assert [tail.index.tolist() for tail in band.tails] == [[30, 120]]


@pytest.mark.process
def test_the_console_script_draws_without_tensorflow_even_inside_a_fork(tmp_path):
    (tmp_path / "train_procgen").mkdir()
    (tmp_path / "train_procgen" / "__init__.py").write_text("raise ImportError('the fork')")
    argv = [SCRIPT, "graph", ROOT / "logs" / "reference", "--published", "--output", "curves.png"]
    result = run(argv, cwd=tmp_path, env=without_tensorflow(tmp_path))
    assert "OpenAI easy-200" in result.stdout and "starpilot" in result.stdout
    pixels = np.asarray(Image.open(tmp_path / "curves.png").convert("RGB"))
    assert (pixels == (31, 119, 180)).all(axis=2).sum() > 100  # the first group's colour
