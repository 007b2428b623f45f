"""The one rule for which runs are the same experiment."""

import pytest
from studies import new_run, record_of, resumed

from train_procgen.settings.identity import describe_weights, diff, identity, usual_settings
from train_procgen.settings.options import Scope
from train_procgen.settings.resolve import resolve


@pytest.mark.parametrize(
    ("line", "ranks"),
    [
        ("--seed 5 --env_name maze --total_timesteps 1e6", 1),
        ("--num_envs 16", 4),
        ("--test_worker_interval 2", 2),
        ("--eval_interval 2 --eval_episodes 3 --save_interval 1 --kernel tensorflow --xla", 1),
        ("--training_mode false --precision float32", 1),
    ],
)
def test_these_are_seeds_of_the_default_experiment(line, ranks):
    assert identity(new_run(line, ranks)).key == identity(new_run("")).key


@pytest.mark.parametrize(
    ("line", "name"),
    [
        ("--lr 1", "lr"),
        ("--num_envs 32", "num_envs over all learners"),
        ("--num_levels 5", "num_levels"),
        ("--precision bfloat16", "precision"),
        ("--label A", "label"),
        ("--load_path weights", "started_from"),
    ],
)
def test_these_are_other_experiments(line, name):
    other, usual = new_run(line), new_run("")
    assert identity(other).key != identity(usual).key
    assert [each.name for each in diff(other, usual, Scope.EXPERIMENT, Scope.COURSE)] == [name]


@pytest.mark.parametrize("ranks", [1, 2, 8])
def test_a_run_that_is_resumed_on_other_ranks_keeps_its_identity(ranks):
    line = "--preset easy-200 --seed 1 --lr_schedule linear"
    assert identity(resumed(line, 4, "", ranks)) == identity(new_run(line, 4))


def test_only_a_launch_whose_updates_were_kept_counts():
    launches = [{}, {"from_update": 3, "precision": "bfloat16"}, {"from_update": 3}]
    record = record_of(new_run(""), launches)
    assert identity(record.to_resume(9).spec).setup.settings["precision"] == "float32"
    record = record_of(new_run(""), [*launches[:2], {"from_update": 4}])
    assert identity(record.to_resume(9).spec).setup.settings["precision"] == "float32 then bfloat16"
    assert identity(record.to_resume(3).spec).setup.settings["precision"] == "float32"


def test_each_games_run_may_start_from_that_games_weights():
    def tuned(source, game, line=""):
        origin = {"started_from": describe_weights(new_run(f"--env_name {source} {line}"), 5)}
        spec = resolve([{"env_name": game, "load_path": source}], 1, weights={"origin": origin})
        return identity(spec).key

    assert tuned("maze", "maze") == tuned("miner", "miner") != tuned("maze", "miner")
    assert tuned("maze", "maze") != tuned("maze", "maze", "--lr 1")


def test_an_algorithms_defaults_are_its_usual_settings():
    spec = new_run("--algorithm ppg --ppg_aux_epochs 2")
    usual, setup = usual_settings(spec), identity(spec).setup.settings
    assert {name for name in setup if setup[name] != usual[name]} == {"algorithm", "ppg_aux_epochs"}
