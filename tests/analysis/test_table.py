"""The paper's table: its sources, its statistics and its files."""

import json
import shutil

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from studies import BATCH, report_of, write_run
from support import call, rows, run

from train_procgen.analysis import statistics
from train_procgen.analysis.frame import EVALUATIONS, REPLAYED, ROLLOUTS, TEST, TRAIN, VALIDATION
from train_procgen.analysis.options import GraphConfig, ReadingConfig
from train_procgen.analysis.reading import read_study
from train_procgen.storage.study import write_methods

ODD = r"a_b 5% & #{c} $d^e~ \f [*|<λé>]"


def scores_of(result):
    return [(row["train"], row["test"], row["gap"]) for row in result.rows]


def test_each_row_says_how_it_was_measured(tmp_path):
    columns = {"eval_train_eprewmean": [3], "eval_eprewmean": [4]}
    write_run(tmp_path / "0", [1], [2], columns=columns, scores={1: (5, 6)}, curriculum="plr")
    frame, _, _ = read_study([tmp_path], ReadingConfig(), GraphConfig())
    found = frame.sort_values("value")[["value", "split", "source", "evaluation"]]
    assert found.to_numpy().tolist() == [
        [1, REPLAYED, ROLLOUTS, ""],
        [2, TEST, ROLLOUTS, ""],
        [3, TRAIN, VALIDATION, ""],
        [4, TEST, VALIDATION, ""],
        [5, TRAIN, EVALUATIONS, "default"],
        [6, TEST, EVALUATIONS, "default"],
    ]
    assert set(frame.steps) == {BATCH}


def test_a_gap_subtracts_like_from_like(tmp_path):
    evaluated = {
        "eval_train_eprewmean": ["", 3.5],
        "eval_eprewmean": ["", 3],
        "eval_eprewstd": ["", 1],
    }
    write_run(tmp_path / "0", [1, 2], columns=evaluated)
    result = report_of(tmp_path, ".")
    assert scores_of(result) == [(3.5, 3, 0.5)] and "evaluation while training" in result.stdout

    write_run(tmp_path / "1", [2, 3], seed=1)
    result = report_of(tmp_path, ".")
    assert scores_of(result) == [(2, 3, None)] and result.rows[0]["test_runs"] == 1
    assert "only 1 of the 2 runs" in result.stderr

    del evaluated["eval_train_eprewmean"]
    write_run(tmp_path / "unlimited", [1, 2], columns=evaluated, num_levels=0)
    assert scores_of(report_of(tmp_path, "unlimited")) == [(1.5, None, None)]


@pytest.mark.usefixtures("figures")
def test_stored_evaluations_are_used_if_all_runs_have_current_ones(tmp_path):
    write_run(tmp_path / "0", [1, 1], scores={1: (6, 5), 2: (9, 7)})
    write_run(tmp_path / "1", [3, 3], scores={1: (8, 5), 2: (10, 6)}, seed=1)
    result = report_of(tmp_path, ".", "--split", "test")
    assert scores_of(result) == [(9.5, 6.5, 3)] and "6.50 ± 0.71" in result.stdout
    assert "curves are from stored evaluations" in result.stdout and "test return" in result.curves
    assert scores_of(report_of(tmp_path, ".", "--max_steps", BATCH)) == [(7, 5, 2)]
    assert scores_of(report_of(tmp_path, ".", "--source", "logs")) == [(2, None, None)]

    write_run(tmp_path / "2", [2, 2], scores={1: (7, 2)}, seed=2)
    result = report_of(tmp_path, ".")
    assert scores_of(result) == [(2, None, None)] and "not of the last update" in result.stderr
    assert scores_of(report_of(tmp_path, ".", "--source", "evaluations")) == [(7, 4, 3)]


def test_the_ends_of_an_extended_run_are_no_curve(tmp_path):
    folder = write_run(tmp_path / "0", [1, 1], scores={1: (6, 5), 2: (9, 7)}, launches=[{}] * 2)
    record = json.loads((folder / "config.json").read_text())
    record["launches"][1]["from_update"] = 1
    (folder / "config.json").write_text(json.dumps(record))
    stored = (folder / "evaluations.json").read_text()
    (folder / "evaluations.json").write_text(stored.replace('"launches": 2', '"launches": 1', 2))
    result = report_of(tmp_path, ".")
    assert scores_of(result) == [(9, 7, 2)] and "curves are from the episodes" in result.stdout


def test_an_early_evaluation_has_its_own_steps_and_other_modes_are_warned_of(tmp_path):
    once = [3] + [""] * 10
    columns = dict.fromkeys(("eval_train_eprewmean", "eval_eprewmean", "eval_eprewstd"), once)
    write_run(tmp_path / "0", [1] * 11, columns=columns, label="E")
    write_run(tmp_path / "1", label="H", distribution_mode="hard")
    report = report_of(tmp_path, ".")
    assert [(r["steps"], r["test"]) for r in report.rows if r["group"] == "E"] == [(16384, 3)]
    assert "E has easy; H has hard" in report.stderr


def test_a_first_method_whose_runs_differ_is_no_silent_baseline(tmp_path):
    for seed, (label, lr) in enumerate([("B", 1), ("Z", 1), ("Z", 2)]):
        write_run(tmp_path / str(seed), label=label, lr=lr, seed=seed)
    write_methods(tmp_path, ["Z", "B"])
    result = report_of(tmp_path, ".")
    assert list(result.runs) == ["Z, lr 1", "Z, lr 2", "B"] and "Give --baseline" in result.stderr


def test_a_report_on_another_game_is_not_the_runs_score(tmp_path):
    write_run(tmp_path / "0")
    entry = {"checkpoint": "0/checkpoints/1", "update": 1, "levels": "train", "mean_return": 5}
    report = {"results": [entry | {"use_backgrounds": False}], "method": {}}
    (tmp_path / "e.json").write_text(json.dumps(report))
    assert "another use_backgrounds" in call("graph", "e.json", code=2, cwd=tmp_path).stderr


@pytest.mark.parametrize(("update", "launches", "code"), [(1, 1, 0), (2, 2, 0), (2, 1, 2)])
def test_a_report_of_an_update_that_was_done_again_is_refused(tmp_path, update, launches, code):
    write_run(tmp_path / "0", [1, 1], launches=[{}, {"from_update": 1}])
    entry = {"checkpoint": "0/checkpoints/1", "update": update, "launches": launches}
    report = {"results": [entry | {"levels": "train", "mean_return": 5}], "method": {}}
    (tmp_path / "e.json").write_text(json.dumps(report))
    result = call("graph", "e.json", code=code, cwd=tmp_path)
    assert ("trained again" in result.stderr) == bool(code)


def test_an_evaluation_of_an_update_that_was_done_again_is_dropped(tmp_path):
    stale = write_run(tmp_path / "stale", [1, 1], scores={2: (9, 7)}) / "evaluations.json"
    text = stale.read_text()
    shutil.rmtree(stale.parent)
    write_run(stale.parent, [1, 1], launches=[{}, {"from_update": 1}])
    stale.write_text(text)
    assert scores_of(report_of(tmp_path, ".")) == [(1, None, None)]


@pytest.fixture
def study(tmp_path):
    """On the scale of maze and coinrun, 5 is 0 and 10 is 1."""
    scores = {"PPO": {"maze": (5, 6), "coinrun": (7, 8)}, ODD: {"maze": (6, 9), "coinrun": (9, 11)}}
    for index, (label, games) in enumerate(scores.items()):
        for game, tests in games.items():
            for seed, test in enumerate(tests):
                settings = {"env_name": game, "seed": seed, "label": label}
                folder = tmp_path / "logs" / f"{index}-{game}-{seed}"
                write_run(folder, [10], [test], columns={"loss/x": [seed]}, **settings)
    return tmp_path


@pytest.mark.usefixtures("figures")
def test_the_table_and_its_files(study):
    flags = (
        "--baseline",
        "PPO",
        "--markdown",
        "t.md",
        "--seeds_csv",
        "s.csv",
        "--comparison",
        "c.svg",
    )
    result = report_of(study, "logs", *flags, "--column", "loss/x", "--source", "logs")
    assert result.stderr == "" and "loss/x" in result.curves
    lines = (study / "t.md").read_text().splitlines()
    assert lines[0] == r"| game | PPO | a\_b 5% \& #{c} \$d^e\~ \\f \[\*\|\<λé\>\] |"
    assert lines[2:4] == [
        "| coinrun | 7.50 ± 0.71 | **10.00** ± 1.41 |",
        "| maze | 5.50 ± 0.71 | **7.50** ± 2.12 |",
    ]
    assert [
        [cell.split(" [")[0].strip() for cell in line.split("|")[1:-1]] for line in lines[4:10]
    ] == [
        ["mean", "0.300", "**0.750**"],
        ["median", "0.300", "**0.750**"],
        ["IQM", "0.300", "**0.800**"],
        ["optimality gap", "0.700", "**0.300**"],
        ["IQM difference over PPO", "-", "0.500"],
        ["probability of improvement over PPO", "-", "0.938"],
    ]
    last = rows(study / "s.csv")[-1]
    assert [last[k] for k in ("group", "game", "seed", "test", "normalised_test")] == [
        *(ODD, "maze", "1", "9.0", "0.8")
    ]
    overall = {row["measure"] for row in result.json["rows"] if row["game"] == "all"}
    assert overall == {"normalised mean", "normalised iqm"}  # users' programs read these names
    assert "performance profiles" in (study / "c.svg").read_text()
    assert "is not one of" in call("graph", "logs", "--baseline", "P", code=2, cwd=study).stderr


def test_other_games_and_other_steps_are_warned_of(study):
    write_run(study / "logs" / "more", [10, 10], [10, 10], label="More")
    write_run(study / "logs" / "miner", [10], [10], label="More", env_name="miner")
    result = report_of(study, "logs", "--baseline", "PPO", "--markdown", "t.md", "--source", "logs")
    assert "over different games" in result.stderr and "More lacks coinrun" in result.stderr
    assert "**" not in (study / "t.md").read_text().split("| mean |")[1]
    assert f"--max_steps {BATCH} lines them up" in result.stderr
    assert result.json["comparisons"][-1]["games"] == ["maze"]


@pytest.mark.process
@pytest.mark.skipif(
    not (shutil.which("pdflatex") and shutil.which("pdftotext")), reason="needs TeX"
)
def test_the_latex_compiles_alone_and_within_a_paper(study):
    report_of(study, "logs", "--baseline", ODD, "--latex", "table.tex")
    body = r"\tiny\input{table}\par\procgencaption\par The end"
    paper = r"\documentclass{article}\begin{document}" + body + r"\end{document}"
    (study / "paper.tex").write_text(paper)
    for name, last in (("table", "16,384"), ("paper", "The end")):
        run(["pdflatex", "-halt-on-error", "-interaction=nonstopmode", name], cwd=study)
        text = run(["pdftotext", "-layout", f"{name}.pdf", "-"], cwd=study).stdout
        assert "5% & #{c} $d" in text and "7.50 ± 0.71" in text and last in text
        assert "Return on test levels" in text


@given(st.integers(0, 1000), st.integers(1, 6), st.integers(1, 5), st.integers(1, 5))
def test_the_statistics_are_rliables(seed, games, runs, other_runs):
    from rliable import metrics

    rng = np.random.default_rng(seed)
    ours, theirs = (rng.integers(-2, 14, (n, games)) / 10 for n in (runs, other_runs))
    names = ("mean", "median", "iqm", "optimality_gap")
    for statistic, name in zip(statistics.AGGREGATES.values(), names, strict=True):
        assert statistic(*ours.T) == pytest.approx(getattr(metrics, f"aggregate_{name}")(ours))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(statistics, "bootstrap", lambda data, f, _: statistics.Estimate(f(*data)))
        difference, probability = statistics.compare(ours.T, theirs.T).values()
    assert probability.value == pytest.approx(metrics.probability_of_improvement(ours, theirs))
    iqms = map(metrics.aggregate_iqm, (ours, theirs))
    assert difference.value == pytest.approx(np.subtract(*iqms))


@pytest.mark.learning
def test_the_intervals_are_rliables(monkeypatch):
    """Both are Monte Carlo estimates. 2,000 resamples place an end within about 2% of the width."""
    # rliable needs arch 7, which calls this decorator as it was before pandas 3.
    monkeypatch.setattr("pandas.util._decorators.deprecate_kwarg", lambda *_, **__: lambda f: f)
    from rliable import library, metrics

    def assert_close(ours, theirs):
        theirs = np.squeeze(theirs)
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=0.08 * np.max(theirs[1] - theirs[0]))

    np.random.seed(0)  # rliable draws from NumPy's global stream
    ours, theirs = np.random.default_rng(0).normal([[[0.6]], [[0.5]]], 0.25, (2, 5, 4))
    names = ("mean", "median", "iqm", "optimality_gap")
    for name, estimate in zip(names, statistics.aggregates(ours.T).values(), strict=True):
        function = getattr(metrics, f"aggregate_{name}")
        found = library.get_interval_estimates(
            {"": ours}, lambda x, f=function: np.array([f(x)]), reps=2000
        )
        assert_close(estimate[1:], found[1][""])

    def both(x, y):
        wins = np.mean((x[:, None] > y) + (x[:, None] == y) / 2)
        return np.array([metrics.aggregate_iqm(x) - metrics.aggregate_iqm(y), wins])

    ends = library.get_interval_estimates({"": (ours, theirs)}, both, reps=2000)[1][""]
    for estimate, expected in zip(
        statistics.compare(ours.T, theirs.T).values(), ends.T, strict=True
    ):
        assert_close(estimate[1:], expected)
    thresholds = np.linspace(0, 1, 5)
    profile, _ = library.create_performance_profile({"": ours}, thresholds, reps=10)
    np.testing.assert_allclose(
        statistics.performance_profile(ours.T, thresholds).value, profile[""]
    )
