"""A paper's table holds evaluations of finished runs, and test scores only of unseen levels."""

import json
import shlex
from dataclasses import replace

import numpy as np
import pytest
from studies import BATCH, report_of, store, write_run
from support import CARTPOLE, call, needs_procgen, train

from train_procgen.storage.record import Ending, read_record, write_record

FOR_PAPER = [("--markdown", "t.md"), ("--latex", "t.tex"), ("--comparison", "t.svg")]


def refusal(folder, *flags):
    message = call("graph", ".", *flags, cwd=folder, code=2).stderr
    assert not list(folder.glob("t.*"))
    return message


@pytest.mark.parametrize("output", FOR_PAPER)
def test_logs_are_tabulated_only_when_asked_for(tmp_path, output):
    write_run(tmp_path / "a", [3], [2])
    assert "Run train-procgen evaluate a --store" in refusal(tmp_path, *output)
    for flags in ([], [*output, "--source", "logs"]):
        report = report_of(tmp_path, "a", *flags)
        assert report.rows[0]["test"] == 2 and "favour short episodes" in report.caption


@pytest.mark.parametrize("flags", [(), ("--source", "logs"), ("--max_steps", 3 * BATCH)])
def test_an_unfinished_run_is_refused(tmp_path, flags):
    write_run(tmp_path / "a", [1] * 4, [1] * 4, scores={2: (3, 2), 4: (5, 4)})
    write_run(
        tmp_path / "b", [1] * 2, [1] * 2, scores={2: (7, 6)}, seed=1, global_timesteps=4 * BATCH
    )
    assert "train --resume --log_dir b" in refusal(tmp_path, *FOR_PAPER[0], *flags)
    for earlier in (("--max_steps", 2 * BATCH), ("--source", "evaluations")):
        [row] = report_of(tmp_path, "a", "b", *FOR_PAPER[0], *earlier).rows
        assert (row["test"], row["steps"]) == (4, 2 * BATCH)


@pytest.mark.parametrize("flags", [(), ("--max_steps", 99 * BATCH)])
def test_an_evaluation_of_an_earlier_update_is_refused(tmp_path, flags):
    store(write_run(tmp_path / "a", [1] * 25, scores={25: (3, 2)}), "hard", {"mean_return": 9})
    named = "--evaluation", "hard", *FOR_PAPER[0], *flags
    assert "not of the last update. Run train-procgen evaluate a" in refusal(tmp_path, *named)
    assert report_of(tmp_path, "a", *named, "--source", "evaluations").rows[0]["test"] == 9


@pytest.mark.parametrize("source", ["auto", "evaluations", "logs"])
def test_runs_that_their_method_ended_are_each_scored_at_their_own_end(tmp_path, figures, source):
    for seed, (end, value) in enumerate([(2, 4), (14, 8)]):
        curve, more = [0, 0, 0, 0, *[value] * 10][-end:], {"global_timesteps": 20 * BATCH}
        run = write_run(
            tmp_path / f"{seed}", curve, curve, scores={end: (9, value)}, seed=seed, **more
        )
        write_record(run, replace(read_record(run), finished=end, ending=Ending(end, "Early", "")))
    assert report_of(tmp_path, ".", *FOR_PAPER[0], "--source", source).rows[0]["test"] == 6
    assert "32,768 to 229,376" in (tmp_path / "t.md").read_text()


@pytest.mark.parametrize(
    "logged",
    [{"test": [2]}, {"columns": {"eval_eprewmean": [2], "eval_eprewstd": [1]}}],
    ids=["test workers", "validation"],
)
def test_weights_that_may_have_seen_every_level_have_no_test_score(tmp_path, logged):
    write_run(tmp_path / "a", [3], launches=[{"test_levels_not_unseen": "so it is"}], **logged)
    assert "there is no test score" in refusal(tmp_path, *FOR_PAPER[0], "--source", "logs")
    [row] = report_of(tmp_path, "a").rows
    assert (row["train"], row["test"], row["gap"], row["other"]) == (3, None, None, 2)


@needs_procgen
@pytest.mark.long
def test_unlimited_levels_leave_no_test_score_even_through_load_path(tmp_path):
    flags = "--eval_interval", 1, "--eval_episodes", 1
    train(tmp_path / "all", 1, "--num_levels", 0, *flags)
    train(tmp_path / "next", 1, "--load_path", tmp_path / "all", *flags)
    for run in ("all", "next"):
        [row] = report_of(tmp_path, run).rows
        assert row["test"] is None and row["other"] is not None


def test_other_programs_logs_stand_beside_our_evaluations(tmp_path):
    write_run(tmp_path / "a", [3], [2], scores={1: (9, 8)}, label="Ours")
    (tmp_path / "b.csv").write_text(f"method,game,split,steps,return\nTheirs,maze,test,{BATCH},5\n")
    report = report_of(tmp_path, "a", "b.csv", *FOR_PAPER[0])
    assert [(row["group"], row["test"]) for row in report.rows] == [("Ours", 8), ("Theirs", 5)]
    assert "for Theirs, from the episodes of training" in report.caption


def test_the_ranges_of_the_papers_appendix_come_from_a_file(tmp_path):
    def iqm(*flags):
        report = report_of(tmp_path, "--restrict_training_set", *flags)
        found = {(a["split"], a["measure"]): a["value"] for a in report.json["aggregates"]}
        return round(found["test", "IQM"], 3), report.caption

    (tmp_path / "ranges.csv").write_text("\ufeffGame;Low;High\r\nJumper;3,0;10\r\nleaper;3;10")
    value, caption = iqm("--ranges", "ranges.csv")
    assert (iqm()[0], value) == (0.351, 0.326) and "The range of leaper is 3 to 10." in caption


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("game,low\nmaze,1", "needs the columns low and high"),
        ("game,low,high\nmase,1,2", "did you mean maze"),
        ("game,low,high\nmaze,2,2", "a low below its high"),
        ("game,low,high\nmaze,1,", "a low below its high"),
        ("game,low,high\nmaze,1,2\nMaze,1,3", "line 3: give maze once"),
    ],
)
def test_bad_ranges_are_refused(tmp_path, text, words):
    (tmp_path / "ranges.txt").write_text(text)
    assert words in refusal(tmp_path, "--ranges", "ranges.txt")


@pytest.mark.parametrize("has_log", [True, False])
def test_a_seed_that_has_no_return_yet_is_not_left_out(tmp_path, has_log):
    write_run(tmp_path / "a", scores={1: (3, 2)})
    write_run(tmp_path / "b", ["nan"], seed=1, global_timesteps=2 * BATCH)
    if not has_log:
        (tmp_path / "b" / "progress.csv").unlink()
    assert "b cannot be scored" in refusal(tmp_path, *FOR_PAPER[0])


def test_the_command_in_a_refusal_cures_it(tmp_path):
    train(tmp_path / "a", 1, "--num_levels", 9, base=CARTPOLE)
    flags = "--episodes", 2, "--seed", 3, "--deterministic", "--name", "n", "--levels", 20, 21
    call("evaluate", "a", "--store", *flags, cwd=tmp_path)
    train(tmp_path / "a", 2, "--num_levels", 9, "--resume", base=CARTPOLE)
    table = *FOR_PAPER[0], "--evaluation", "n"
    call(*shlex.split(refusal(tmp_path, *table).partition("Run train-procgen")[2]), cwd=tmp_path)
    assert report_of(tmp_path, "a", *table).rows[0]["steps"] == 64


@needs_procgen
@pytest.mark.long
def test_a_run_on_several_games_has_a_row_for_each_and_is_no_seed_of_other_runs(tmp_path, figures):
    for name, games in (("both", "coinrun,maze"), ("one", "maze")):
        train(tmp_path / name, 1, "--env_name", games, "--label", "A")
    flags = "--episodes", 20, "--max_steps", 100, "--store", "--json", "scores.json"
    call("evaluate", "both", "one", *flags, cwd=tmp_path)
    games = json.loads((tmp_path / "scores.json").read_text())["results"][1]["by_game"]
    report = report_of(tmp_path, "both", *FOR_PAPER[0], "--published", "--reported", "PPG")
    ours = {row["game"]: row for row in report.rows if row["group"] == "A"}
    assert {game: row["test"] for game, row in ours.items()} == {
        g: e["mean_return"] for g, e in games.items()
    }
    assert ours["maze"]["overlap"] == games["maze"]["overlap"] and len(report.rows) == 6
    [mean] = [
        a
        for a in report.json["aggregates"]
        if (a["group"], a["split"], a["measure"]) == ("A", "test", "mean")
    ]
    assert mean["value"] == pytest.approx(np.mean([e["normalized_return"] for e in games.values()]))
    assert "trained on all its games at once" in report.caption
    assert report_of(tmp_path, "both", "one").runs == {"A, trained on coinrun,maze": 1, "A": 1}
