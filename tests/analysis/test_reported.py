"""Other papers' numbers beside the user's own."""

import re

import pytest
from studies import report_of, write_run
from support import ROOT, call, rows

CASE = ROOT / "tests" / "data" / "other-logs" / "reported"
HEADER = "method,game,test,std,runs\n"


@pytest.fixture
def study(tmp_path):
    for game in ("maze", "coinrun"):
        for seed in range(2):
            write_run(tmp_path / f"{game}{seed}", [9], [6 + seed], env_name=game, seed=seed)
    return tmp_path


def cells(path):
    lines = [line for line in path.read_text().replace("*", "").splitlines() if "|" in line]
    return {name: rest for name, *rest in (line[2:-2].split(" | ") for line in lines)}


def test_reported_columns_are_marked_and_change_no_other(study):
    (study / "seeds.txt").write_text(
        "Method;Game;Seed;Train;Test\n"
        "Y;Maze;0;9;7,5\nY;Maze;1;9;8,5\nY;Coin Run;0;10;9\nY;Coin Run;1;10;9\nY;heist;0;1;1"
    )
    flags = (".", "--source", "logs", "--baseline", "PPO", "--markdown")
    report_of(study, *flags, "before.md")
    more = ("--seeds_csv", "s.csv", "--comparison", "c.svg", "--reported", "ppg", "seeds.txt")
    result = report_of(study, *flags, "after.md", *more)
    before, after = cells(study / "before.md"), cells(study / "after.md")
    assert all(after[name][0] == own for name, [own] in before.items())
    assert after["game"] == ["PPO", "PPG (reported)", "Y (reported)"] and "heist" not in after
    shipped = rows(ROOT / "train_procgen" / "analysis" / "reported.csv")
    ppg = {row["game"]: row for row in shipped if row["method"] == "PPG"}
    maze, coinrun = (float(ppg[game]["test"]) for game in ("maze", "coinrun"))
    assert after["maze"][1:] == [f"{maze:.2f} ± {float(ppg['maze']['std']):.2f}", "8.00 ± 0.71"]
    assert after["mean"][1] == f"{(maze + coinrun - 10) / 10:.3f}" and after["IQM"][1] == "-"
    assert re.search(r"\| IQM \|[^*]*?\n", (study / "after.md").read_text())  # none is the best
    assert after["IQM difference over PPO"][2].startswith("0.450")
    assert (after["runs"], after["steps"][1:]) == (["2", "10", "2"], ["25,000,000", "-"])
    assert result.rows[-1]["gap"] == 1 and len(rows(study / "s.csv")) == 4
    assert "16,384 to 25,000,000 steps" in result.stderr


def test_a_reported_test_score_is_never_beside_a_training_score(tmp_path):
    flags = (CASE / "mine", "--distribution_mode", "easy", "--reported", CASE / "paper.csv")
    lines = report_of(tmp_path, *flags).stdout.splitlines()
    assert [line.split()[1:] for line in lines if line.startswith("maze")] == [
        ["-", "6.20", "±", "0.30"],
        ["7.00", "-"],
    ]


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("method,game,test\nX,maze,1\n", "no column seed or runs"),
        ("method,game,train,test,std,runs\nX,maze,2,1,1,3\n", "train_std or test_std"),
        (HEADER + "X,maz,1,1,3\n", "line 2: maz is not a game"),
        (HEADER + "X,maze,1,1,3\nX,Maze,2,1,3\n", "line 3: an earlier line"),
        (HEADER + "X,maze,6.2 ± 0.3,,3\n", "line 2: test is '6.2 ± 0.3'"),
        (HEADER + "X,maze,1,1,3\n,coinrun,1,1,3\n", "line 3: it lacks its method"),
        (HEADER + "X,maze,1,1,0\n", "runs must be at least 1"),
        (HEADER + "X,heist,1,1,3\n", "no score of X on maze"),
    ],
)
def test_a_file_in_doubt_is_refused(tmp_path, text, words):
    (tmp_path / "paper.csv").write_text(text)
    flags = (CASE / "mine", "--reported", "paper.csv")
    assert words in call("graph", *flags, code=2, cwd=tmp_path).stderr


def test_a_table_that_was_copied_from_a_paper(tmp_path):
    text = "Caf\u00e9,Maze,\u22121.5,1,3\nCafe\u0301,Heist,2,1,3\n"
    (tmp_path / "paper.csv").write_text(HEADER + text, "utf-8")
    result = report_of(
        tmp_path, "--restrict_training_set", "--env_name", "maze,heist", "--reported", "paper.csv"
    )
    found = [(row["group"], row["test"]) for row in result.rows[2:]]
    assert found == [("Caf\u00e9 (reported)", -1.5), ("Caf\u00e9 (reported)", 2)]


def test_the_shipped_scores_are_only_for_their_experiment(tmp_path):
    write_run(tmp_path / "0", [9], [5], distribution_mode="hard")
    for name, words in (("PPG", "--distribution_mode easy --num_levels 200"), ("PG", "use PPG")):
        assert words in call("graph", ".", "--reported", name, code=2, cwd=tmp_path).stderr
