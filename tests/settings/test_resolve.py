"""From flags, presets and a stored run to a `RunSpec`. Nothing here trains or writes a file."""

from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st
from studies import flags_of as read
from studies import new_run, resumed

from train_procgen import PPO2, Addon, option
from train_procgen.errors import UsageError
from train_procgen.runtime.host import divide_cores
from train_procgen.settings.kinds import Real, Whole
from train_procgen.settings.presets import FAST
from train_procgen.settings.resolve import StoredRun, combine, repeating, resolve
from train_procgen.settings.training import TrainConfig
from train_procgen.settings.user_code import name_of
from train_procgen.training.notes import idle_flag_warnings, remarks_on_settings


def test_defaults_are_the_originals():
    original = {
        **{"env_name": "coinrun", "num_envs": 64, "distribution_mode": "hard", "num_levels": 0},
        **{"start_level": 0, "test_worker_interval": 0, "timesteps_per_proc": 50_000_000},
        **{"nsteps": 256, "nminibatches": 8, "noptepochs": 3, "lr": 5e-4, "cliprange": 0.2},
        **{"gamma": 0.999, "lam": 0.95, "ent_coef": 0.01, "vf_coef": 0.5, "max_grad_norm": 0.5},
        "reward_gamma": 0.99,
    }
    spec = resolve([{}], 1)
    assert spec.config.as_dict().items() >= original.items()
    assert spec.updates == 3051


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
    assert len({resolve([{}], 1).config.seed for _ in range(5)}) > 1
    assert resolve([{"seed": 0}], 1).config.seed == 0


def test_global_timesteps_are_split_over_the_learners_only():
    spec = new_run("--global_timesteps 491520 --test_worker_interval 4", 4)
    assert spec.roles == ("learner", "learner", "learner", "test")
    assert (spec.config.timesteps_per_proc, spec.updates) == (163840, 10)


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
            resolve([{"preset": preset}], ranks)
        return
    spec = resolve([{"preset": preset}], ranks)
    assert (spec.roles, spec.global_batch, spec.updates) == (roles, envs * 256, updates)
    assert (spec.config.distribution_mode, spec.config.num_levels) == (mode, levels)
    [note] = remarks_on_settings(spec)
    assert f"{learners} x {envs // learners} environments" in note


def test_flags_override_a_preset():
    line = "--preset hard-500 --num_envs 8 --timesteps_per_proc 4096 --test_worker_interval 0"
    spec = new_run(f"{line} --num_levels 5", 3)
    assert (spec.learners, spec.global_batch, spec.updates) == (3, 3 * 8 * 256, 2)
    assert spec.config.num_levels == 5


@pytest.mark.parametrize(
    ("line", "words"),
    [("--test_worker_interval 4", "no test worker"), ("--start_level 5", "ignores --start_level")],
)
def test_flags_without_effect_warn(line, words):
    [warning] = idle_flag_warnings(new_run(line, 3))
    assert words in warning and not list(idle_flag_warnings(new_run("--preset easy-200", 1)))


def test_a_batch_below_the_papers_points_to_the_preset():
    [note] = remarks_on_settings(new_run("--num_levels 500", 1))
    assert "--preset hard-500" in note and "256" in note
    assert not list(remarks_on_settings(new_run("--num_levels 500", 4)))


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
    stored = new_run(line, 2)
    for flags in (line, ""):
        spec = resolve([read(flags)], ranks, StoredRun(stored, stored))
        again = resolve([read(flags)], 4, StoredRun(spec, stored))
        for later in (spec, again):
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
    first = new_run("--timesteps_per_proc 1e6", 2)
    longer = resolve([read("--timesteps_per_proc 2e6")], 2, StoredRun(first, first))
    assert (first.updates, longer.updates) == (61, 122)
    assert resolve([read("--timesteps_per_proc 1e6")], 2, StoredRun(longer, first)).updates == 122
    with pytest.raises(UsageError, match="can only grow"):
        resolve([read("--timesteps_per_proc 2e5")], 2, StoredRun(longer, first))


def test_the_timer_is_not_inherited_and_switches_can_be_turned_off():
    first = "--max_hours 1 --xla --eval_interval 2 --video_best"
    config = resumed(first, 1, "--xla false --video_best false --eval_interval 0", 1).config
    assert (config.max_hours, config.xla, config.video_best) == (None, False, False)


@pytest.mark.parametrize(
    "change",
    ["--lr 0.1", "--seed 2", "--env_name maze", "--dropout 0.5", "--nsteps 128"],
)
def test_another_experiment_is_refused_by_name(change):
    with pytest.raises(UsageError, match=change):
        resumed("--seed 1", 1, change, 1)


def test_another_global_batch_is_refused():
    with pytest.raises(UsageError, match=r"--num_envs over all learners 16 \(the run has 64\)"):
        resumed("", 1, "--num_envs 8", 2)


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
    config = new_run(line, 4).config
    assert (config.preset, config.num_levels, config.num_envs) == ("easy-200,a2c", 200, 32)
    assert (config.nsteps, config.lr, config.vf_coef, config.gamma) == (5, 7e-4, 1, 0.9)
    assert resumed(line, 4, line, 2).config.optimizer == "rmsprop"


@pytest.mark.parametrize("presets", ["easy-200 fast", "fast easy-200", "fast --preset easy-200"])
@pytest.mark.parametrize(("ranks", "learners"), [(1, 1), (2, 1), (8, 4)])
def test_fast_has_its_own_budget_on_any_ranks(presets, ranks, learners):
    spec = new_run(f"--preset {presets}", ranks)
    assert (spec.learners, spec.global_envs, spec.config.num_levels) == (learners, 64, 200)
    assert spec.global_timesteps == FAST["global_timesteps"]
    [note] = remarks_on_settings(spec)
    assert f"preset easy-200 fast is divided into {learners} x {64 // learners} " in note


def test_fast_is_nothing_but_flags():
    flags = " ".join(f"--{name} {v}" for name, v in FAST.items() if name != "global_envs")
    typed = new_run(f"--preset easy-200 {flags} --seed 0", 2).config
    named = new_run("--preset easy-200 fast --seed 0", 2).config
    assert replace(named, preset="easy-200") == typed


@pytest.mark.parametrize("presets", ["fast", "hard-500 fast"])
def test_fast_says_that_it_was_not_tuned_for_hard_mode(presets):
    spec = new_run(f"--preset {presets}", 4)
    assert spec.global_envs == 64
    assert "tuned on Procgen's easy mode alone" in next(remarks_on_settings(spec))


def test_a_resume_can_turn_wandb_off():
    assert resumed("--wandb_project x", 1, "", 1).config.wandb_project == "x"
    assert resumed("--wandb_project x", 1, "--wandb_project none", 1).config.wandb_project is None


def test_any_function_has_a_name_that_can_be_stored():
    function = eval("lambda: 0", {"__name__": "<my-nets>"})
    assert TrainConfig(network=name_of(function)).network == "_my_nets_:_lambda_"


class Mine(PPO2):
    defaults = {"num_envs": 8, "num_levels": 7, "lr": 1, "gamma": 0.1, "lam": 0.1}  # noqa: RUF012
    size = option(4, "a number from a list", choices=(4, 8))
    share = option(0.5, "another", choices=(0.25, 0.5))


def test_each_source_overrides_those_before_it():
    file, flags = {"algorithm": Mine, "preset": "easy-200", "gamma": 0.2}, {"lam": 0.3}
    callers = {"lr": 2, "nsteps": 16}
    config = resolve([file | {"lam": 0.2}, flags], 1, defaults=callers, weights={"lstm": 2}).config
    assert (config.nsteps, config.lr, config.lstm) == (16, 1, 2)
    assert (config.num_envs, config.num_levels, config.gamma, config.lam) == (64, 200, 0.2, 0.3)


def test_a_later_layers_preset_overrides_an_earlier_layers_settings():
    shared = {"distribution_mode": "easy", "num_envs": 2, "timesteps_per_proc": 512, "lr": 0.1}
    spec = resolve([shared, {"preset": "hard-500"}], 1)
    assert (spec.config.distribution_mode, spec.global_envs, spec.updates) == ("hard", 256, 3051)
    assert spec.config.lr == 0.1


def test_a2c_in_a_later_layer_keeps_the_experiment():
    config = resolve([{"preset": "easy-200", "lr": 0.1}, {"preset": "a2c"}], 1).config
    assert (config.preset, config.num_levels, config.lr) == ("easy-200,a2c", 200, 7e-4)


LAYERS = st.fixed_dictionaries(
    {},
    optional={
        "preset": st.sampled_from(["easy-200", "hard-all", "a2c", "easy-all,a2c"]),
        "num_envs": st.sampled_from([8, 16]),
        "num_levels": st.sampled_from([0, 5]),
        "lr": st.sampled_from([0.1, 0.2]),
        "global_timesteps": st.sampled_from([10**6, 10**7]),
    },
)


@given(LAYERS, LAYERS)
def test_the_last_layer_that_speaks_of_a_setting_decides_it(lower, upper):
    both, alone = (resolve([{"seed": 0}, *each], 2).config for each in ([lower, upper], [upper]))
    below, presets = resolve([lower], 2).config, upper.get("preset", "")
    for name, is_set in (("lr", "a2c" in presets), ("num_levels", "-" in presets)):
        assert getattr(both, name) == getattr(alone if is_set or name in upper else below, name)
    assert resolve([{"seed": 0}, combine([lower, upper])], 2).config == both


def test_choices_limit_an_option_of_any_type():
    options = resolve([{"algorithm": Mine, "size": "8"}], 1).config.part_options
    assert options == {"size": 8, "share": 0.5}
    for bad, words in (({"size": 5}, "use one of 4, 8"), ({"share": 0.3}, "one of 0.25, 0.5")):
        with pytest.raises(UsageError, match=words):
            resolve([{"algorithm": Mine, **bad}], 1)
    with pytest.raises(UsageError, match="bound a number"):
        option("text", "", low=0)


def test_a_class_may_gain_an_option_between_launches():
    before = type("Extra", (Addon,), {})
    after = type("Extra", (Addon,), {"bonus": option(1.0, "")})
    first = resolve([{"addon": before}], 1)
    assert resolve([{"addon": after}], 1, StoredRun(first, first)).config.part_options is None
    with pytest.raises(UsageError, match=r"--bonus 2\.0"):
        resolve([{"addon": after, "bonus": 2}], 1, StoredRun(first, first))


def test_auto_is_float32_and_on_a_resume_the_runs_own_precision():
    assert new_run("--network stored_code:trunk", 1).config.precision == "float32"
    assert new_run("--network mlp --precision bfloat16", 1).config.precision == "float32"
    assert resumed("--precision bfloat16", 1, "--precision auto", 1).config.precision == "bfloat16"


def test_only_a_keras_trunk_can_leave_training_mode():
    assert new_run("--network stored_code:trunk", 1).config.training_mode
    assert not new_run("--network stored_code:trunk --training_mode false", 1).config.training_mode
    assert new_run("--training_mode false", 1).config.training_mode


def test_a_repeat_with_another_algorithm_keeps_only_what_the_run_had_changed():
    spec = new_run("--algorithm ppg --ppg_aux_epochs 2 --lr 0.1 --num_envs 16", 2)
    same = resolve([repeating(spec, {})], 1)
    assert (same.config.part_options["ppg_aux_epochs"], same.config.num_envs) == (2, 32)
    flags = {"algorithm": "ppo2"}
    config = resolve([repeating(spec, flags), flags], 2).config
    assert (config.noptepochs, config.lr, config.seed) == (3, 0.1, spec.config.seed)
    assert config.part_options is None
