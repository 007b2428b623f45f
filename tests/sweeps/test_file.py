"""A sweep file's runs, and what is refused before any of them starts."""

import json

import pytest
from studies import flags_of, new_run, record_of, write_run
from support import ROOT, assert_same_run, call, needs_procgen, train

from train_procgen.errors import UsageError
from train_procgen.runtime import cuda
from train_procgen.settings.identity import identity
from train_procgen.settings.resolve import resolve
from train_procgen.storage.evaluations import store_evaluations
from train_procgen.storage.record import read_record
from train_procgen.sweeps import local
from train_procgen.sweeps.file import SweepRun, read_sweep
from train_procgen.sweeps.state import check_run, require_same_run

HEAD = 'log_dir = "logs"\ngames = ["starpilot", "miner"]\nseeds = [0, 1]\n'


@pytest.fixture
def sweep(tmp_path):
    def sweep(text, *flags, code=0):
        (tmp_path / "study.toml").write_bytes(text.encode())
        return call("sweep", "study.toml", *flags, code=code, cwd=tmp_path)

    return sweep


def test_the_manuals_file_as_an_editor_on_windows_saves_it(sweep, tmp_path):
    text = (ROOT / "docs" / "sweeps.md").read_text().split("```toml\n")[1].partition("```")[0]
    listed = sweep("\ufeff" + text.replace("\n", "\r\n"), "--dry_run").stdout
    assert "12 run(s)" in listed and "mpiexec -np 2 train-procgen evaluate" in listed
    study = read_sweep(tmp_path / "study.toml")
    assert study.labels == ["PPO", "Impoola, lr 0.0005", "Impoola, lr 0.001"]
    last = study.runs[-1]
    assert (last.name, last.ranks, last.settings["lr"]) == (
        "Impoola-lr-0.001/miner/seed-1",
        2,
        1e-3,
    )
    assert [path.name for path in tmp_path.iterdir()] == ["study.toml"]


@pytest.mark.parametrize("name", ["easy-all", "easy-200", "hard-all", "hard-500"])
def test_the_papers_experiments(tmp_path, name):
    listed = call("sweep", ROOT / "examples" / "sweeps" / f"{name}.toml", "--dry_run", cwd=tmp_path)
    steps = 24_985_600 if "easy" in name else 199_950_336
    assert (
        listed.stdout.endswith(f"48 run(s) of {48 * steps:,} steps in all\n") and not listed.stderr
    )


def test_the_fast_study(tmp_path):
    listed = call("sweep", ROOT / "examples" / "sweeps" / "fast.toml", "--dry_run", cwd=tmp_path)
    assert listed.stdout.endswith(f"16 run(s) of {16 * 5_799_936:,} steps in all\n")
    assert not listed.stderr


def test_a_game_has_its_own_settings_under_the_methods_label():
    runs = read_sweep(ROOT / "examples" / "sweeps" / "idaac.toml").runs[:16]
    configs = {run.settings["env_name"]: check_run(run).spec.config for run in runs}
    intervals = {game: c.part_options["daac_value_interval"] for game, c in configs.items()}
    assert (intervals["bigfish"], intervals["starpilot"]) == (32, 1)
    assert {config.label for config in configs.values()} == {"IDAAC"}


@pytest.mark.parametrize(("updates", "is_warned"), [(32, True), (33, False)])
def test_ppg_that_ends_before_its_auxiliary_phase_is_warned_of(sweep, updates, is_warned):
    method = f"algorithm = 'ppg'\nnum_envs = 8\ntotal_timesteps = {updates * 8 * 256}"
    shown = sweep(f"{HEAD}[methods.A]\n{method}", "--dry_run").stderr
    assert ("never has one" in shown) == is_warned


def test_lists_budgets_and_placeholders(tmp_path):
    (tmp_path / "s.toml").write_text(
        f'{HEAD}[settings]\ntotal_timesteps = 1e6\nload_path = "a/{{game}}-{{seed}}"\n[methods.A]\n'
        'global_timesteps = 2e6\nregularizer = ["l2", "drac"]\ndepths = [[16], [16, 32]]\n'
    )
    first, second = (run.settings for run in read_sweep(tmp_path / "s.toml").runs[:2])
    assert (first["label"], second["depths"]) == ("A, depths 16", (16, 32))
    assert (first["regularizer"], first["load_path"]) == (("l2", "drac"), "a/starpilot-0")
    assert first["global_timesteps"] == 2_000_000 and "timesteps_per_proc" not in first


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (f"{HEAD}[methods.A]\n[methods.B]\nlr = -1", "the method B: lr -1 is not allowed"),
        (f"{HEAD}[methods.A]\nlr = true", "lr True is not allowed"),
        (f"{HEAD}[methods.A]\nnetwrk = 'mlp'", "no option netwrk (did you mean network?)"),
        (f"{HEAD}[methods.A]\ndistribution_mode = 'extreme'", "A/miner/seed-0"),
        (f"{HEAD}[methods.A]\naddon = 'absent:Addon'", "there is no module absent"),
        (f"{HEAD}[methods.A]\nnum_envs = 1e5", "cannot fit in memory"),
        (f"{HEAD}[methods.A]\nseed = 1", "use seeds"),
        (f"{HEAD}[methods.A]\nconfig = 'a.toml'", "config cannot be set in a file"),
        (f"{HEAD}[methods.A]\nnetwork = impoola", "line 5"),
        (f"{HEAD}[methods.lr0.1]", "needs quotes"),
        (f"{HEAD}[methods.'a b']\n[methods.'A/b']", "would share the folder"),
        (f"{HEAD}[methods.A]\nlr = {[*range(99)]}\nlam = {[1] * 99}", "limit of 10,000 runs"),
        (f"{HEAD}lr = 1\n[methods.A]", "it goes under [settings]"),
        (f"{HEAD}[methods.A]\n[evaluate]\nepisodes = 0", "[evaluate]: episodes 0"),
        (f"{HEAD}[methods.A]\n[slurm]\nntasks = 2", "cannot set ntasks"),
        (f"{HEAD}[methods.A]\n[evaluate]\nnum_levels = 5", "needs a name: [evaluate.NAME]"),
        (f"{HEAD}[methods.A]\n[evaluate.x]\ndistribution_mode = 'extreme'", "[evaluate.x]"),
        (f"{HEAD}[methods.A]\n[evaluate.x]\nlr = 1", "lr cannot be set here"),
        (f"{HEAD}[methods.A.games.minor]\nlr = 1", "did you mean miner"),
        (f"{HEAD}[methods.A.games.miner]\nlr = [1, 2]", "cannot be a grid"),
        (HEAD, "it has no method"),
        (HEAD.replace("1]", "0]") + "[methods.A]", "none twice"),
        (HEAD.replace("[0, 1]", "3") + "[methods.A]", "seeds must be a list"),
        (HEAD.replace("miner", "minor") + "[methods.A]", "did you mean miner"),
    ],
)
def test_one_bad_run_refuses_all(sweep, tmp_path, text, words):
    [message] = sweep(text, code=2).stderr.splitlines()
    assert words in message and not (tmp_path / "logs").exists()


def test_a_method_that_has_begun_cannot_change_even_by_omission(sweep, tmp_path):
    write_run(tmp_path / "logs/A/miner/seed-1", env_name="miner", seed=1, label="A", lr=0.1)
    text = f"{HEAD}[methods.A]\npreset = 'easy-200'\n"
    assert "lr 0.1 (now 0.0005)" in sweep(text, code=2).stderr
    assert "1 stopped, 3 waiting" in sweep(f"{text}lr = 0.1", "--status").stdout


def test_a_methods_preset_is_on_top_of_the_shared_settings(tmp_path):
    (tmp_path / "s.toml").write_text(
        f"{HEAD}[settings]\npreset = 'easy-200'\ndistribution_mode = ['easy', 'hard']\n"
        "[methods.Hard]\npreset = 'hard-500'\n[methods.A2C]\npreset = 'a2c'"
    )
    configs = [check_run(run, None).spec.config for run in read_sweep(tmp_path / "s.toml").runs[:3]]
    assert [(c.label, c.distribution_mode, c.num_levels, c.nsteps) for c in configs] == [
        ("Hard", "hard", 500, 256),
        ("A2C, distribution_mode easy", "easy", 200, 5),
        ("A2C, distribution_mode hard", "hard", 200, 5),
    ]


@pytest.mark.parametrize(
    ("first", "now", "ranks", "words"),
    [
        ("--preset easy-all", "--preset easy-all", 4, None),
        ("--preset easy-all", "--preset easy-all --global_timesteps 50e6", 2, None),
        ("", "", 2, r"num_envs over all learners 64 \(now 128\)"),
        ("--total_timesteps 1e6", "--total_timesteps 1e6 --num_envs 32", 2, "updates 61"),
        ("--lr_schedule linear", "--lr_schedule linear --total_timesteps 6e7", 1, "schedule_steps"),
        ("--precision bfloat16", "", 1, r"precision bfloat16 \(now float32\)"),
        ("", "--precision bfloat16", 1, "precision float32 then bfloat16"),
        ("--label a-b", "--label a/b", 1, None),
    ],
)
def test_a_sweep_resumes_a_run_only_if_it_would_stay_in_its_column(first, now, ranks, words):
    stored = record_of(new_run(f"--seed 0 {first}")).to_resume(1)
    run = SweepRun("", None, flags_of(f"--seed 0 {now}"), ranks, {})
    new = resolve([run.settings], ranks)
    if words:
        with pytest.raises(UsageError, match=words):
            require_same_run(run, new, stored)
    else:
        require_same_run(run, new, stored)
        assert identity(resolve([run.settings], ranks, stored)) == identity(new)


def test_a_trial_run_is_not_done_once_its_budget_is_removed(sweep, tmp_path):
    usual = {"distribution_mode": "hard", "num_levels": 0}
    write_run(tmp_path / "logs/A/miner/seed-1", env_name="miner", seed=1, label="A", **usual)
    assert "updates 1 (now 3051)" in sweep(f"{HEAD}[methods.A]", "--dry_run", code=2).stderr


def test_checkpoints_that_are_scored_are_not_evaluated_again(tmp_path):
    (tmp_path / "s.toml").write_text(
        HEAD.replace('"logs"', f'"{tmp_path}"')
        + "[methods.A]\npreset = 'easy-200'\ntotal_timesteps = 32768\n"
        + "[evaluate]\ncheckpoint = 'all'"
    )
    run = read_sweep(tmp_path / "s.toml").runs[0]
    write_run(run.folder, [1, 1], env_name="starpilot", label="A")
    (run.folder / "checkpoints").mkdir()
    paths = [run.folder / "checkpoints" / f"00000{update}.safetensors" for update in (1, 2)]
    for path in paths:
        path.touch()
    scored = [{"update": 2, "levels": "train", "mean_return": 1, "episodes": 1000}]
    store_evaluations(run.folder, read_record(run.folder), scored, {"seed": 0}, "default")
    [evaluate] = local.commands_of(check_run(run))
    assert [word for word in evaluate if not word.startswith("--")] == ["evaluate", str(paths[0])]


def test_jobs_divide_the_cores_and_the_gpus(monkeypatch):
    monkeypatch.setattr(local.os, "sched_getaffinity", lambda _: {0, 1, 2, 3, 8})
    monkeypatch.setattr(cuda, "cards", lambda: [None] * 2)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "5,7")

    def dealt(jobs):
        return [(s.cores, s.environment["CUDA_VISIBLE_DEVICES"]) for s in local.deal_out(jobs)]

    assert dealt(2) == [([0, 1], "5"), ([2, 3, 8], "7")]
    assert dealt(4) == [([0], "5"), ([1], "5"), ([2], "7"), ([3, 8], "7")]
    assert [slot.environment[cuda.RUNS_PER_GPU] for slot in local.deal_out(3)] == ["2", "2", "1"]


@needs_procgen
def test_train_repeats_a_run_from_its_config_with_flags_on_top(tmp_path):
    train(tmp_path / "a", 2, "--algorithm", "daac", "--daac_value_epochs", 1, "--label", "Mine")
    result = call("train", "--config", tmp_path / "a" / "config.json", "--log_dir", tmp_path / "b")
    assert_same_run(tmp_path / "a", tmp_path / "b")
    assert not result.stderr
    assert "daac_value_epochs 1 (default 9)" in result.stdout and "gamma" not in result.stdout

    (tmp_path / "t.toml").write_text(
        "depths = [2]\nnum_envs = 1\nnsteps = 8\nglobal_timesteps = 1e6\nlr = 0.1\nclip_vf = false"
    )
    call(
        "train",
        "--config",
        "t.toml",
        "--total_timesteps",
        8,
        "--lr",
        0.2,
        "--log_dir",
        "c",
        cwd=tmp_path,
    )
    settings = json.loads((tmp_path / "c" / "config.json").read_text())["settings"]
    assert [settings[name] for name in ("lr", "clip_vf", "global_timesteps")] == [0.2, False, 8]


def test_a_runs_config_never_imports_code(tmp_path):
    (tmp_path / "trap.py").write_text("open('imported', 'w')")
    record = write_run(tmp_path / "a") / "config.json"
    record.write_text(record.read_text().replace('"addon": null', '"addon": ["trap:Addon"]'))
    assert "pass --addon again" in call("train", "--config", "a", code=2, cwd=tmp_path).stderr
    assert not (tmp_path / "imported").exists()
