"""Every number in a table or a figure is what its caption says, or the command refuses."""

import re

import pytest
from studies import BATCH, report_of, store, write_run
from support import ROOT, call, rows

from train_procgen.analysis.tables import wrap
from train_procgen.storage.study import write_methods

STICKY = "sticky_actions:StickyActions"


def refusal(folder, *flags):
    before = set(folder.iterdir())
    stderr = call("graph", ".", *flags, code=2, cwd=folder).stderr
    assert set(folder.iterdir()) == before
    return stderr


def lines_of(figure):
    """The style and the values of each line of the first panel, without the caps of error bars."""
    lines = [line for line in figure.axes[0].lines if line.get_marker() != "_"]
    return [(line.get_linestyle(), list(line.get_ydata())) for line in lines]


def legend_of(figure):
    return [text.get_text() for text in figure.legends[0].get_texts()]


@pytest.mark.parametrize(
    "flags", ["--latex t.tex", "--markdown t.md", "--comparison c.pdf", "--split test"]
)
def test_training_returns_never_stand_in_for_test_returns(tmp_path, flags):
    write_run(tmp_path / "evaluated", [9, 9], scores={2: (8, 5)})
    assert "--checkpoint all" in refusal(tmp_path, *flags.split(), "--max_steps", BATCH)
    write_run(tmp_path / "late", [9, 9], seed=1)
    assert "of late. Run train-procgen evaluate late --store" in refusal(tmp_path, *flags.split())


def test_training_returns_are_shown_under_their_own_name(tmp_path):
    write_run(tmp_path / "0", [9, 9])
    shown = report_of(tmp_path, ".").stdout
    assert shown.startswith("Return on training levels") and "9.00" in shown
    assert "give --split train" in refusal(tmp_path, "--latex", "t.tex", "--source", "logs")
    report_of(tmp_path, ".", "--latex", "t.tex", "--split", "train", "--source", "logs")
    assert r"\procgencaption{Return on training levels" in (tmp_path / "t.tex").read_text()


def test_a_papers_table_neither_drops_a_run_nor_changes_its_source(tmp_path):
    write_run(tmp_path / "0", [9], [4], scores={1: (8, 5)})
    write_run(tmp_path / "1", [9], [2], seed=1)
    assert "give --source logs" in refusal(tmp_path, "--markdown", "t.md")
    flags = ("--markdown", "t.md", "--source", "logs")
    assert report_of(tmp_path, ".", *flags).rows[0]["test"] == 3
    write_run(tmp_path / "2", [9], seed=2)
    assert "there is no test score of 2" in refusal(tmp_path, *flags)
    write_run(tmp_path / "3", ["nan"], scores={1: (8, 5)}, seed=3)
    assert "no return in the logs of 3" in refusal(tmp_path, *flags, "--split", "train")
    write_run(tmp_path / "4", ["nan", 9], ["nan", 2], seed=4)
    assert "before the first score of 4" in refusal(tmp_path, *flags, "--max_steps", BATCH)


def test_a_figure_of_test_returns_holds_test_returns(tmp_path, figures):
    write_run(tmp_path / "0", [9, 9], scores={2: (8, 5)}, columns={"loss/x": [1, 2]})
    report_of(tmp_path, ".", "--split", "test")
    assert [values for _, values in lines_of(figures[0])] == [[5]]
    assert "no test log has" in refusal(tmp_path, "--split", "test", "--column", "loss/x")


def test_a_test_score_without_a_curve_is_drawn_as_a_point(tmp_path, figures):
    write_run(tmp_path / "0", [9, 9], scores={2: (8, 5)}, columns={"loss/x": [1, 2]}, label="A")
    write_run(tmp_path / "1", [7, 7], [3, 3], scores={2: (6, 4)}, label="B")
    said = report_of(tmp_path, ".").stdout
    assert [values for _, values in lines_of(figures[-1])] == [[9, 9], [5], [7, 7], [3, 3]]
    assert "For A, the figure's test returns are from stored evaluations" in said
    for flags in ("--split train", "--column loss/x", "--source logs"):
        assert "figure's test returns" not in report_of(tmp_path, ".", *flags.split()).stdout
        assert [5] not in [values for _, values in lines_of(figures[-1])]


def test_a_short_run_beside_openais_final_scores(tmp_path):
    write_run(tmp_path / "0", [9], [4], env_name="miner")
    flags = ("--published_steps", 25_000_000)
    assert "without --published" in refusal(tmp_path, *flags)
    assert "needs a path" in call("graph", "--published", *flags, code=2, cwd=tmp_path).stderr
    result = report_of(tmp_path, ".", "--published", *flags)
    ours, theirs = (row for row in result.json["rows"] if row["game"] == "miner")
    assert (ours["steps"], theirs["steps"]) == (BATCH, 24_985_600)
    assert theirs["test"] == pytest.approx(9.40, abs=0.005)
    assert "Do not compare them" in result.stderr


def test_a_named_evaluation_has_its_own_table_and_caption(tmp_path):
    folder = write_run(tmp_path / "0", scores={1: (8, 5)})
    result = {"mean_return": 2, "episodes": 7, "capped_episodes": 3}
    method = {"addons": [STICKY], "addon_options": {"sticky_probability": 0.5}, "max_steps": 5}
    store(folder, "sticky", result, **method)
    usual, named = report_of(tmp_path, "."), report_of(tmp_path, ".", "--evaluation", "sticky")
    assert (usual.rows[0]["test"], named.rows[0]["test"], named.rows[0]["train"]) == (5, 2, None)
    assert usual.caption.endswith("Each evaluation played 1,000 episodes.")
    assert named.caption.endswith(
        f"played 7 episodes, with the add-on {STICKY} and sticky_probability 0.5. In all, 3 "
        "episode(s) were cut off at the cap of 5 steps."
    )
    assert "--evaluation default or sticky" in refusal(tmp_path, "--evaluation", "stick")


@pytest.mark.parametrize(
    ("result", "method", "name"),
    [
        ({"episodes": 10}, {}, "episodes"),
        ({}, {"deterministic": True}, "deterministic"),
        ({}, {"addons": [STICKY]}, f"the add-on {STICKY}"),
        ({}, {"game_options": {"use_backgrounds": False}}, "use_backgrounds"),
    ],
)
def test_a_table_holds_one_protocol(tmp_path, result, method, name):
    store(write_run(tmp_path / "a", label="A"), "default", {"mean_return": 5}, seed=3)
    store(write_run(tmp_path / "b", label="B"), "default", {"mean_return": 5} | result, **method)
    assert f"the evaluations differ in {name}:" in refusal(tmp_path)


def test_methods_may_differ_in_the_wrappers_that_they_trained_inside(tmp_path):
    plain = write_run(tmp_path / "a", label="A")
    wrapped = write_run(tmp_path / "b", label="B", addon=STICKY)
    addons = [STICKY]
    store(plain, "default", {"mean_return": 5}, seed=1)
    store(wrapped, "default", {"mean_return": 4}, addons=addons)
    caption = report_of(tmp_path, ".").caption
    assert "1,000 episodes. B was trained inside the add-on " in caption
    for folder in (plain, wrapped):
        store(folder, "all", {"mean_return": 3}, addons=addons, addon_code={STICKY: "1"})
        store(folder, "edited", {"mean_return": 3}, addons=addons, addon_code={STICKY: folder.name})
    assert f"differ in the code of {STICKY}" in refusal(tmp_path, "--evaluation", "edited")
    assert "episodes, with the add-on" in report_of(tmp_path, ".", "--evaluation", "all").caption


def test_another_game_and_mode_are_normalized_as_they_were_played(tmp_path):
    played = {"env_name": "ninja", "distribution_mode": "hard"}
    result = {"levels": "chosen", "held_out": True, "mean_return": 6} | played
    store(write_run(tmp_path / "0"), "ninja", result, game_options=played)
    shown = report_of(tmp_path, ".", "--evaluation", "ninja")
    game, mean, _ = shown.json["rows"]
    assert (game["game"], game["test"], mean["test"]) == ("ninja (trained on maze)", 6, 0.5)
    assert "with env_name ninja and distribution_mode hard" in shown.caption
    assert "no scores to compare" in refusal(tmp_path, "--evaluation", "ninja", "--published")


@pytest.mark.parametrize("held_out", [False, None])
def test_chosen_levels_that_may_have_been_trained_on_are_no_test(tmp_path, held_out):
    result = {"levels": "chosen", "held_out": held_out, "mean_return": 6}
    store(write_run(tmp_path / "0"), "some", result, game_options={"num_levels": 500})
    shown = report_of(tmp_path, ".", "--evaluation", "some")
    assert (shown.rows[0]["test"], shown.rows[0]["other"]) == (None, 6)
    assert shown.caption.startswith("Return on levels that may have been trained on")
    assert "--split other" in refusal(tmp_path, "--evaluation", "some", "--latex", "t.tex")


def test_new_layouts_have_their_own_return(tmp_path):
    train = {"levels": "train", "mean_return": 9}
    for seed, (overlap, unseen) in enumerate([(0.1, 5), (0.2, 6)]):
        test = {"mean_return": 7, "overlap": overlap, "new_layouts": {"mean_return": unseen}}
        store(write_run(tmp_path / str(seed), seed=seed), "default", train, test)
    result = report_of(tmp_path, ".", "--split", "unseen", "--seeds_csv", "s.csv")
    names = ("test", "gap", "unseen", "overlap")
    assert [result.rows[0][name] for name in names] == [7, 2, 5.5, pytest.approx(0.15)]
    assert "5.50 ± 0.71" in result.stdout
    assert rows(tmp_path / "s.csv")[1]["normalised_unseen"] == "0.2"
    report_of(tmp_path, ".", "--split", "overlap", "--latex", "t.tex")
    assert r"maze & 15.0\% $\pm$ 7.1\%" in (tmp_path / "t.tex").read_text()
    assert "score of OpenAI easy-200" in refusal(tmp_path, "--split", "unseen", "--published")
    write_run(tmp_path / "older", scores={1: (9, 7)}, seed=2)
    assert "there is no unseen score of older" in refusal(tmp_path, "--split", "unseen")


@pytest.mark.parametrize("source", ["logs", "evaluations"])
def test_sequential_levels_have_no_gap(tmp_path, source):
    write_run(tmp_path / "0", [9], [5], scores={1: (9, 5)}, use_sequential_levels=True)
    [row] = report_of(tmp_path, ".", "--source", source).rows
    assert (row["train"], row["test"], row["gap"]) == (9, 5, None)


def test_level_replays_returns_are_no_training_returns(tmp_path, figures):
    write_run(tmp_path / "0", [3, 3], [2, 2], scores={2: (8, 5)}, curriculum="plr", label="PLR")
    assert report_of(tmp_path, ".").rows[0]["train"] == 8
    assert lines_of(figures[0]) == [("--", [2, 2]), (":", [3, 3])]
    assert legend_of(figures[0]) == ["PLR", "test", "replayed levels (biased)"]
    [row] = report_of(tmp_path, ".", "--source", "logs").rows
    assert (row["train"], row["gap"], row["replayed"]) == (None, None, 3)


def test_openais_first_point_may_lie_beyond_a_run(tmp_path, figures):
    write_run(tmp_path / "0", ["nan"], scores={1: (8, 5)}, label="Mine")
    result = report_of(tmp_path, ".", "--published")
    assert "scored at 16,384 to 212,992 steps. Do not compare them" in result.stderr
    assert [values for _, values in lines_of(figures[0])][:2] == [[8], [5]]


def test_the_legend_lists_only_what_is_drawn(tmp_path, figures):
    write_run(tmp_path / "a0", [1], label="A")
    write_run(tmp_path / "a1", ["nan", 1], label="A", seed=1)
    assert "no curve to draw" in refusal(tmp_path)
    write_run(tmp_path / "b", [1, 2], label="B")
    report_of(tmp_path, ".")
    assert legend_of(figures[0]) == ["B"]


def test_a_figure_over_games_says_which_methods_have_only_some(tmp_path, figures):
    for label, game in (("A", "maze"), ("A", "miner"), ("B", "maze")):
        write_run(tmp_path / f"{label}-{game}", [9], [5], label=label, env_name=game)
    report_of(tmp_path, ".", "--normalize_and_reduce", "--comparison", "c.svg", "--source", "logs")
    assert legend_of(figures[0])[:2] == ["A", "B (1 of 2 games)"]
    assert "B (1 of 2 games)" in (tmp_path / "c.svg").read_text()


def test_a_sweep_keeps_its_order_and_baseline_from_the_folder_above(tmp_path):
    for label in "AZ":
        write_run(tmp_path / "logs" / "study" / label, label=label)
    write_methods(tmp_path / "logs" / "study", ["Z", "A"])
    result = report_of(tmp_path, "logs")
    assert list(result.runs) == ["Z", "A"] and result.json["comparisons"][0]["baseline"] == "Z"
    write_methods(write_run(tmp_path / "logs" / "second" / "B", label="B").parent, ["B"])
    result = report_of(tmp_path, "logs")
    assert not result.json["comparisons"] and "Give --baseline" in result.stderr


def test_the_shipped_runs_fit_a_screen(tmp_path):
    result = report_of(tmp_path, ROOT / "logs/reference", ROOT / "logs/methods", "--published")
    assert len(result.stdout.splitlines()) < 30 and result.stdout.count("Return on") == 1
    assert {"PPO", "PPG"} <= result.runs.keys()
    alone = report_of(tmp_path, ROOT / "logs/methods").stdout
    assert not re.search("^(mean|median|IQM)", alone, re.MULTILINE)


def test_a_name_breaks_only_between_words():
    assert wrap("standardize_advantages false, UCB-DrAC", 10).split() == [
        *("standardize_advantages", "false,", "UCB-DrAC")
    ]
    assert wrap("hyperparameters/" * 3, 10).split() == ["hyperparameters/"] * 3
