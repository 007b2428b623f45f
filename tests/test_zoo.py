"""The agents in logs/zoo: their settings, their scores in the manual, and their play."""

import json
import re

import numpy as np
import pytest
from support import ROOT, call, latest, needs_procgen, rows

from train_procgen.settings.identity import identity
from train_procgen.storage.record import read_record
from train_procgen.sweeps.file import read_sweep
from train_procgen.sweeps.state import check_run

ZOO = ROOT / "logs" / "zoo"
GAMES = sorted(folder.name for folder in ZOO.iterdir())
TUNING_GAMES = ["bigfish", "miner", "ninja", "starpilot"]
PAGE = (ROOT / "docs" / "zoo.md").read_text()
README = (ROOT / "README.md").read_text()


def stored_results(game):
    results = json.loads((ZOO / game / "evaluations.json").read_text())["results"]
    return [result for result in results if result.get("name", "default") == "default"]


def minutes(game):
    return float(rows(ZOO / game / "progress.csv")[-1]["misc/time_elapsed"]) / 60


@pytest.mark.parametrize("game", GAMES)
def test_an_agent_is_a_finished_run_of_the_sweep_file(game, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    runs = read_sweep(ROOT / "examples" / "sweeps" / "fast.toml").runs
    [planned] = [check_run(run).spec for run in runs if run.settings["env_name"] == game]
    stored = read_record(ZOO / game).spec
    assert identity(stored) == identity(planned) and stored.config.seed == 0
    updates = planned.updates
    assert len(rows(ZOO / game / "progress.csv")) == latest(ZOO / game).update == updates
    scored = [(r["levels"], r["update"], r["episodes"], r["seed"]) for r in stored_results(game)]
    assert scored == [("train", updates, 1000, 0), ("test", updates, 1000, 0)]


@pytest.mark.parametrize("game", GAMES)
def test_the_manual_has_an_agents_scores(game):
    train, test = stored_results(game)
    launches = json.loads((ZOO / game / "config.json").read_text())["launches"]
    cpus = [{"avx2": "AVX2", "avx512": "AVX-512"}[launch["instructions"]] for launch in launches]
    cells = [
        game,
        f"{train['mean_return']:.2f}",
        f"{test['mean_return']:.2f}",
        f"{test['ci_low']:.2f} to {test['ci_high']:.2f}",
        f"{test['overlap']:.1%}",
        f"{test['new_layouts']['mean_return']:.2f}",
        f"{minutes(game):.0f}",
        " and ".join(dict.fromkeys(cpus)),
    ]
    assert f"| {' | '.join(cells)} |" in PAGE.splitlines()


def test_the_manual_has_the_cost_of_all_games():
    times = [minutes(game) for game in GAMES]
    assert f"{sum(times) / 60:.1f} core-hours" in PAGE
    assert f"All {len(GAMES)} games in {sum(times) / 60:.0f} core-hours" in README
    assert f"between {min(times):.0f} and {max(times):.0f} minutes" in README


def test_the_manual_has_the_table_that_its_command_writes(tmp_path):
    flags = PAGE.partition("train-procgen graph logs/zoo")[2].partition("```")[0]
    call("graph", ZOO, *flags.replace("\\\n", "").split(), cwd=tmp_path)
    table = (tmp_path / "zoo.md").read_text().partition("\n\n")[0]
    assert table.count("\n") > len(GAMES) and table in PAGE


def test_the_manual_has_the_scores_with_an_acting_rule(tmp_path):
    runs = (ZOO / game for game in ("heist", "leaper", "maze", "miner"))
    call("graph", *runs, "--evaluation", "default", "no_repeat", "--markdown", "t.md", cwd=tmp_path)
    table = (tmp_path / "t.md").read_text().partition("\n| mean")[0]
    assert table.count("\n") == 5 and table in PAGE


@pytest.mark.slow
@pytest.mark.parametrize(
    "games", [TUNING_GAMES, sorted({*GAMES} - {*TUNING_GAMES}), GAMES], ids=len
)
def test_the_manual_has_the_aggregates_of_the_tuning_games_and_the_others(tmp_path, games):
    flags = ("--published", "--published_steps", 25_000_000, "--json", "out.json")
    call("graph", *(ZOO / game for game in games), *flags, cwd=tmp_path)
    cells = [
        f"{each['value']:.3f}"
        for each in json.loads((tmp_path / "out.json").read_text())["aggregates"]
        if each["split"] == "test" and each["measure"] in ("mean", "IQM")
    ]
    row = rf"\b{len(games)} [a-z ]*\| {re.escape(' | '.join(cells))} \|"
    assert re.search(row, PAGE) and re.search(row, README)


@needs_procgen
@pytest.mark.learning
@pytest.mark.parametrize(
    "game", [pytest.param(g, marks=[pytest.mark.slow] * (g != "ninja")) for g in GAMES]
)
def test_an_agent_earns_its_stored_score(tmp_path, game):
    call("evaluate", ZOO / game, "--episodes", 50, "--json", tmp_path / "out.json")
    played = json.loads((tmp_path / "out.json").read_text())["results"]
    for new, stored in zip(played, stored_results(game), strict=True):
        assert (new["env_name"], new["levels"]) == (game, stored["levels"])
        error = stored["std_return"] / np.sqrt(50)
        assert abs(new["mean_return"] - stored["mean_return"]) < 4 * error
