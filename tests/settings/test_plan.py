"""From flags to a plan, for new and resumed runs."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from train_procgen.cli.flags import Flags
from train_procgen.errors import UsageError
from train_procgen.runtime.host import divide_cores
from train_procgen.settings.kinds import Real, Whole
from train_procgen.settings.plan import plan_new_run
from train_procgen.settings.resume import plan_resumed_run
from train_procgen.settings.training import TrainConfig
from train_procgen.settings.user_code import name_of


def read(line):
    flags = Flags("train", "")
    flags.add_group(TrainConfig)
    return flags.read(line.split())


def resumed(first_line, first_ranks, line, ranks):
    stored = plan_new_run(read(first_line), first_ranks)
    return plan_resumed_run(read(line), stored, stored, ranks)


def test_defaults_are_the_originals():
    original = {
        **{"env_name": "coinrun", "num_envs": 64, "distribution_mode": "hard", "num_levels": 0},
        **{"start_level": 0, "test_worker_interval": 0, "timesteps_per_proc": 50_000_000},
        **{"nsteps": 256, "nminibatches": 8, "noptepochs": 3, "lr": 5e-4, "cliprange": 0.2},
        **{"gamma": 0.999, "lam": 0.95, "ent_coef": 0.01, "vf_coef": 0.5, "max_grad_norm": 0.5},
        "reward_gamma": 0.99,
    }
    plan = plan_new_run({}, 1)
    assert plan.config.as_dict().items() >= original.items()
    assert plan.updates == 3051


def test_values_as_people_type_them():
    line = "--total_timesteps 25e6 --num_levels=1_000 --use_backgrounds False --paint_vel_info"
    assert read(f"{line} --max_grad_norm none") == {
        "timesteps_per_proc": 25_000_000,
        "num_levels": 1000,
        "use_backgrounds": False,
        "paint_vel_info": True,
        "max_grad_norm": None,
    }


@given(st.one_of(st.integers(-2, 13), st.floats(-2, 13), st.floats()), st.booleans())
def test_a_number_is_accepted_exactly_when_it_is_in_range(number, as_text):
    in_range, value = 1 <= number <= 10, str(number) if as_text else number
    for kind, is_allowed in ((Real(1, 10), in_range), (Whole(1, 10), in_range and number % 1 == 0)):
        if is_allowed:
            assert kind.convert(value) == number
        else:
            with pytest.raises(ValueError, match=r"^use a"):
                kind.convert(value)


@given(st.one_of(st.text(st.characters(exclude_categories=["N"])), st.none()))
def test_what_is_not_a_number_is_refused(value):
    for kind in (Whole(1, 10), Real(1, 10)):
        with pytest.raises(ValueError, match=r"^use a"):
            kind.convert(value)


def test_a_seed_is_drawn_when_absent():
    assert len({plan_new_run({}, 1).config.seed for _ in range(5)}) > 1
    assert plan_new_run({"seed": 0}, 1).config.seed == 0


def test_global_timesteps_are_split_over_the_learners_only():
    plan = plan_new_run(read("--global_timesteps 491520 --test_worker_interval 4"), 4)
    assert plan.roles == ("learner", "learner", "learner", "test")
    assert (plan.config.timesteps_per_proc, plan.updates) == (163840, 10)


@pytest.mark.parametrize("ranks", range(1, 9))
@pytest.mark.parametrize(
    ("preset", "mode", "levels", "envs", "updates"),
    [
        ("easy-all", "easy", 0, 64, 1525),
        ("easy-200", "easy", 200, 64, 1525),
        ("hard-all", "hard", 0, 256, 3051),
        ("hard-500", "hard", 500, 256, 3051),
    ],
)
def test_presets_keep_the_papers_batch_and_budget(ranks, preset, mode, levels, envs, updates):
    roles = tuple("test" if levels and rank % 2 else "learner" for rank in range(ranks))
    learners = roles.count("learner")
    if learners not in (1, 2, 4, 8):
        with pytest.raises(UsageError, match=f"{envs} environments, which {learners} learners"):
            plan_new_run({"preset": preset}, ranks)
        return
    plan = plan_new_run({"preset": preset}, ranks)
    assert (plan.roles, plan.global_batch, plan.updates) == (roles, envs * 256, updates)
    assert (plan.config.distribution_mode, plan.config.num_levels) == (mode, levels)
    [note] = plan.notes
    assert f"{learners} x {envs // learners} environments" in note


def test_flags_override_a_preset():
    line = "--preset hard-500 --num_envs 8 --timesteps_per_proc 4096 --test_worker_interval 0"
    plan = plan_new_run(read(f"{line} --num_levels 5"), 3)
    assert (plan.learners, plan.global_batch, plan.updates) == (3, 3 * 8 * 256, 2)
    assert plan.config.num_levels == 5


@pytest.mark.parametrize(
    ("line", "words"),
    [("--test_worker_interval 4", "no test worker"), ("--start_level 5", "ignores --start_level")],
)
def test_flags_without_effect_warn(line, words):
    [note] = plan_new_run(read(f"{line} --distribution_mode easy"), 3).notes
    assert note.startswith("warning") and words in note


def test_a_batch_below_the_papers_points_to_the_preset():
    [note] = plan_new_run({"num_levels": 500}, 1).notes
    assert "--preset hard-500" in note and "256" in note
    assert plan_new_run({"num_levels": 500}, 4).notes == ()


@given(st.integers(1, 128), st.integers(1, 16))
def test_learners_divide_all_cores(cores, learners):
    threads = [divide_cores(cores, learners, index) for index in range(learners)]
    assert sum(threads) == max(cores, learners)
    assert max(threads) - min(threads) <= 1


@pytest.mark.parametrize("ranks", [1, 2, 4, 8])
@pytest.mark.parametrize(
    "line", ["--num_envs 16 --timesteps_per_proc 81920", "--preset easy-200", "--lr 1e-3"]
)
def test_the_first_command_line_resumes_on_any_number_of_ranks(line, ranks):
    stored = plan_new_run(read(line), 2)
    for flags in (line, ""):
        plan = plan_resumed_run(read(flags), stored, stored, ranks)
        again = plan_resumed_run(read(flags), plan, stored, 4)
        for later in (plan, again):
            assert (later.global_batch, later.updates) == (stored.global_batch, stored.updates)
            assert later.config.seed == stored.config.seed


def test_a_larger_budget_extends_a_run():
    first = "--num_envs 16 --timesteps_per_proc 8192"
    assert resumed(first, 2, "--timesteps_per_proc 16384", 2).updates == 4
    assert resumed(first, 2, "--global_timesteps 32768", 1).updates == 4
    assert resumed(first, 2, "--num_envs 32 --timesteps_per_proc 8192", 1).updates == 2
    with pytest.raises(UsageError, match=r"ambiguous.*--global_timesteps"):
        resumed(first, 2, "--timesteps_per_proc 32768", 1)


def test_a_budget_never_shrinks():
    first = plan_new_run(read("--timesteps_per_proc 1e6"), 2)
    longer = plan_resumed_run(read("--timesteps_per_proc 2e6"), first, first, 2)
    assert longer.notes == ("the budget grows from 61 to 122 updates",)
    assert plan_resumed_run(read("--timesteps_per_proc 1e6"), longer, first, 2).updates == 122
    with pytest.raises(UsageError, match="can only grow"):
        plan_resumed_run(read("--timesteps_per_proc 2e5"), longer, first, 2)


def test_the_timer_is_not_inherited_and_switches_can_be_turned_off():
    first = "--max_hours 1 --xla --eval_interval 2 --video_best"
    config = resumed(first, 1, "--xla false --video_best false --eval_interval 0", 1).config
    assert (config.max_hours, config.xla, config.video_best) == (None, False, False)


@pytest.mark.parametrize(
    "change",
    ["--lr 0.1", "--seed 2", "--env_name maze", "--num_envs 8", "--dropout 0.5", "--nsteps 128"],
)
def test_another_experiment_is_refused_by_name(change):
    with pytest.raises(UsageError, match=change):
        resumed("--seed 1", 1, change, 1)


def test_what_does_not_alter_the_experiment_may_change():
    line = "--save_interval 5 --max_hours 2 --eval_interval 3 --eval_episodes 7"
    assert resumed("", 1, line, 1).config.eval_episodes == 7
    with pytest.raises(UsageError, match="--eval_episodes 7"):
        resumed("--eval_interval 3", 1, line, 1)
    with pytest.raises(UsageError, match="--distribution_mode easy"):
        resumed("--preset hard-all", 1, "--preset easy-all --num_envs 256", 1)


@pytest.mark.parametrize("presets", ["a2c easy-200", "easy-200,a2c", "a2c --preset easy-200"])
def test_a2c_combines_with_an_experiment(presets):
    line = f"--preset {presets} --gamma 0.9"
    config = plan_new_run(read(line), 4).config
    assert (config.preset, config.num_levels, config.num_envs) == ("easy-200,a2c", 200, 32)
    assert (config.nsteps, config.lr, config.vf_coef, config.gamma) == (5, 7e-4, 1, 0.9)
    assert resumed(line, 4, line, 2).config.optimizer == "rmsprop"


def test_a_resume_can_turn_wandb_off():
    assert resumed("--wandb_project x", 1, "", 1).config.wandb_project == "x"
    assert resumed("--wandb_project x", 1, "--wandb_project none", 1).config.wandb_project is None


def test_any_function_has_a_name_that_can_be_stored():
    function = eval("lambda: 0", {"__name__": "<my-nets>"})
    assert TrainConfig(network=name_of(function)).network == "_my_nets_:_lambda_"
