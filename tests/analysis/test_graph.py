"""Learning curves: the logs that are read, the arithmetic, and the figure."""

import json
import shutil

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from support import ROOT, SCRIPT, STORED_RUN, rows, run, without_tensorflow

from train_procgen.analysis.log_file import read_log
from train_procgen.analysis.plot import over_seeds
from train_procgen.analysis.report import graph
from train_procgen.analysis.series import Series
from train_procgen.analysis.statistics import interquartile_mean, mean_over_games
from train_procgen.errors import UsageError

HEADER = "eplenmean,eprewmean,misc/nupdates,misc/total_timesteps\n"


def log_text(returns):
    return HEADER + "".join(f"80.5,{r},{n}.0,{n * 16384}.0\n" for n, r in enumerate(returns, 1))


def write_log(path, returns):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(log_text(returns))


@pytest.fixture
def table(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def table(*paths, **flags):
        graph({"paths": list(map(str, paths)), "json": "table.json", **flags})
        return json.loads((tmp_path / "table.json").read_text())["rows"]

    return table


@pytest.mark.parametrize(
    ("flags", "means", "iqms"),
    [
        ({"max_steps": 122 * 16384}, (0.205, 0.142), (0.124, 0.090)),
        ({}, (0.600, 0.355), (0.627, 0.351)),
        ({"distribution_mode": "hard"}, (0.512, 0.275), (0.520, 0.245)),
    ],
)
def test_openais_known_answers(table, flags, means, iqms):
    *games, mean, iqm = table(restrict_training_set=True, normalize_and_reduce=True, **flags)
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
    ours, mean, _, theirs, *_ = table(".", published=True)
    assert (ours["group"], ours["game"], ours["runs"]) == ("hard-500", "maze", 2)
    assert (ours["train"], ours["train_low"], ours["test"], ours["gap"]) == (7.5, 7, 4, 3.5)
    assert ours["steps"] == theirs["steps"] == 13 * 16384 * 4
    assert (theirs["group"], mean["train"]) == ("OpenAI hard-500", pytest.approx(3.5 / 6))


def test_baselines_logs_among_other_files(table, tmp_path, capsys):
    write_log(tmp_path / "=$x^$" / "seed1" / "progress.csv", [1, 2, 3])
    write_log(tmp_path / "=$x^$" / "seed1" / "progress-rank003.csv", [1, 1, 1])
    write_log(tmp_path / "=$x^$" / "seed2" / "progress.csv", [3, 4])
    (tmp_path / "empty.csv").touch()
    (tmp_path / "shopping.csv").write_text("milk,2\n")
    with pytest.raises(UsageError, match="give --env_name"):
        table(".")
    flags = {"env_name": "heist", "learners": 3, "distribution_mode": "extreme", "csv": "t.csv"}
    shutil.copy(tmp_path / "=$x^$" / "seed1" / "progress-rank003.csv", tmp_path / "=$x^$" / "seed2")
    [row] = table(".", "=$x^$", **flags)
    assert (row["runs"], row["steps"], row["train"], row["test"]) == (2, 2 * 3 * 16384, 2.5, 1)
    assert rows(tmp_path / "t.csv")[0]["group"] == "./=$x^$"
    warnings = capsys.readouterr().err
    assert all(w in warnings for w in ("empty.csv: it is empty", "shopping.csv", "seed2 ends at"))
    with pytest.raises(UsageError, match="in easy or hard mode"):
        table(".", **flags, normalize_and_reduce=True)
    with pytest.raises(UsageError, match=r"it is a log"):
        table(".", **flags | {"csv": "=$x^$/seed1/progress-rank003.csv"})


def test_our_runs_are_grouped_and_named_by_their_difference(table, tmp_path):
    changes = {"a": {}, "b": {"seed": 8, "save_interval": 1}, "c": {"lr": 0.001}}
    for name, change in changes.items():
        record = shutil.copytree(STORED_RUN, tmp_path / "logs" / name) / "config.json"
        content = json.loads(record.read_text())
        record.write_text(json.dumps(content | {"settings": content["settings"] | change}))
        for log, score in (("progress.csv", 3), ("progress-test.csv", 2)):
            text = f"eprewmean,misc/global_timesteps,misc/total_timesteps\n{score},64,32\n"
            (record.parent / log).write_text(text)
    write_log(tmp_path / "logs" / "a" / "set-aside-1" / "progress.csv", [50])
    found = [row for row in table("logs", output="x.svg") if row["measure"] == "return"]
    assert [(r["group"], r["runs"], r["steps"], r["gap"]) for r in found] == [
        ("lr 0.0005", 2, 64, 1),
        ("lr 0.001", 1, 64, 1),
    ]
    assert "lr 0.001" in (tmp_path / "x.svg").read_text()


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
    found = {row["group"]: (row["runs"], row["test"]) for row in table(".", env_name="maze")}
    alone = dict.fromkeys(("a/ppo", "a/drac", "levels/200", "levels/500"), (1, None))
    assert found == alone | {"b": (2, 1)}


def test_a_test_log_that_stopped_long_ago_gives_no_gap(table, tmp_path):
    write_log(tmp_path / "progress.csv", [5] * 30)
    write_log(tmp_path / "progress-test.csv", [1] * 20)
    [row] = table(".", env_name="maze")
    assert (row["train"], row["test"], row["gap"]) == (5, None, None)


def test_under_level_replay_the_evaluated_return_is_the_training_return(table, tmp_path, capsys):
    record = shutil.copytree(STORED_RUN, tmp_path / "run") / "config.json"
    record.write_text(record.read_text().replace('"nsteps"', '"curriculum": "plr", "nsteps"'))
    log, text = tmp_path / "run" / "progress.csv", "eprewmean,{},misc/global_timesteps\n9,3,32\n"
    log.write_text(text.format("eval_train_eprewmean"))
    assert table("run")[0]["train"] == 3
    log.write_text(text.format("fps"))
    assert table("run")[0]["train"] == 9 and "replay biases" in capsys.readouterr().err


def test_sequential_levels_are_neither_normalised_nor_set_beside_openais(table, tmp_path):
    record = shutil.copytree(STORED_RUN, tmp_path / "run") / "config.json"
    record.write_text(
        record.read_text().replace('sequential_levels": false', 'sequential_levels": true')
    )
    (tmp_path / "run" / "progress.csv").write_text("eprewmean,misc/global_timesteps\n30,32\n")
    assert [row["measure"] for row in table("run", published=True)] == ["return"]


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
        HEADER + "".join(reversed(TEXT.splitlines(keepends=True)[1:])),
    ],
)
def test_a_log_that_was_saved_again_reads_the_same(tmp_path, text):
    (tmp_path / "log.csv").write_bytes(text.encode())
    series = read_log(tmp_path / "log.csv").series("eprewmean", 1)
    assert series.returns.tolist() == [1.5, -2.25, 4]
    assert series.steps.tolist() == [16384, 49152, 65536]


@given(st.integers(0, len("80.5,7.125,5.0,81920")))
def test_a_half_written_row_is_whole_or_left_out(tmp_path_factory, cut):
    path, row = tmp_path_factory.getbasetemp() / "cut.csv", "80.5,7.125,5.0,81920"
    path.write_text(TEXT + row[:cut])
    assert read_log(path).series("eprewmean", 1).returns[-1] == (7.125 if cut == len(row) else 4)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (TEXT.replace("16384.0", '"16,384"'), "line 2: total_timesteps is '16,384'"),
        (TEXT.replace("1.5", "1.690.000.057"), "line 2: eprewmean is '1.690.000.057'"),
        (TEXT.replace("16384.0", "16.000"), "line 2: total_timesteps is '16.000'"),
        (TEXT.replace("1.5", "1,5"), "line 2: it has 5 cells"),
        (TEXT + "1,9,1,16384\n", "line 6: step 16384 is logged twice"),
    ],
)
def test_an_ambiguous_log_names_the_line(tmp_path, text, words):
    (tmp_path / "log.csv").write_text(text)
    with pytest.raises(UsageError, match=words):
        read_log(tmp_path / "log.csv")


def test_smoothing_counts_updates_and_the_mean_ends_with_the_shortest_run():
    updates = np.array([1, 2, 3, 12])
    long = Series(10 * updates, updates, np.array([1.0, 2, 6, 10]))
    assert long.smoothed(10).returns.tolist() == [1, 1.5, 3, 8]
    curve = over_seeds([long, Series(np.array([10, 30]), np.array([1, 2]), np.array([3.0, 0]))])
    assert (curve.steps.tolist(), curve.mean.tolist()) == ([10, 20, 30], [2, 1.75, 3])
    assert [tail.steps.tolist() for tail in curve.tails] == [[30, 120]]


@pytest.mark.process
def test_the_console_script_draws_without_tensorflow_even_inside_a_fork(tmp_path):
    (tmp_path / "train_procgen").mkdir()
    (tmp_path / "train_procgen" / "__init__.py").write_text("raise ImportError('the fork')")
    argv = [SCRIPT, "graph", ROOT / "logs" / "reference", "--published", "--output", "curves.png"]
    result = run(argv, cwd=tmp_path, env=without_tensorflow(tmp_path))
    assert "OpenAI easy-200" in result.stdout and "starpilot" in result.stdout
    pixels = np.asarray(Image.open(tmp_path / "curves.png").convert("RGB"))
    assert (pixels == (31, 119, 180)).all(axis=2).sum() > 100  # the first group's colour
