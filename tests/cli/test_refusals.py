"""Bad input gets exit code 2 and one line, before TensorFlow loads and before a folder is made."""

import json
import shlex
import shutil
import zipfile

import pytest
from support import PROGRAMS, SCRIPT, STORED_RUN, call, command, python, run, without_tensorflow

from train_procgen.runtime.host import has_gpu_driver


@pytest.fixture
def home(tmp_path):
    home = tmp_path / "home"
    shutil.copytree(STORED_RUN, home / "run")
    (home / "empty").mkdir()
    with zipfile.ZipFile(home / "sb3.zip", "w") as archive:
        archive.writestr("policy.pth", "")
    return home


@pytest.fixture
def refused(home):
    """Runs in this process, unless it is given ranks or environment variables."""

    def contents():
        return {p: p.is_file() and p.read_bytes() for p in home.rglob("*") if p.name != ".lock"}

    def refused(name, line, ranks=None, **variables):
        before = contents()
        if ranks or variables:
            env = without_tensorflow(home.parent) | variables
            result = run(command(name, *shlex.split(line), ranks=ranks), 2, cwd=home, env=env)
        else:
            result = call(name, *shlex.split(line), code=2, cwd=home)
        assert contents() == before
        assert result.stdout == ""
        [message] = result.stderr.splitlines()
        return message

    return refused


TRAIN = [
    ("--env_name coinrn", "--env_name coinrn | did you mean coinrun?"),
    ("--env_name maze,starplot", "did you mean starpilot?"),
    ("--num_level 5", "--num_level | did you mean --num_levels?"),
    ("--distribution_mode extreme", "extreme | coinrun | easy, hard, exploration"),
    ("--distribution_mode exploration --num_levels 5", "--num_levels 5 | exploration"),
    ("--env_name maze,heist,miner", "--num_envs 64 | 3 games"),
    ("--num_levels -1", "--num_levels -1 | from 0 to"),
    ("--start_level 2147483000 --num_levels 1000", "overflows | 2147483647"),
    ("--nminibatches 7", "--nminibatches 7 | 16384"),
    ("--augment crop", "unknown flag --augment (see --help)"),
    ("--total_timesteps 1e18", "at most 1e15"),
    ("--log_dir caf\udce9", "caf\\xe9 | not UTF-8"),
    ("--algorithm pgg", "--algorithm pgg | ppo2, ppg, daac"),
    ("--ppg_aux_epochs 2", "--ppg_aux_epochs | --algorithm ppg"),
    ("--algorithm ppg --ppg_architecture single", "single | dual, detach"),
    ("--algorithm ppg --lstm 8", "--lstm 8 is not allowed with --algorithm ppg"),
    ("--algorithm ppg --num_envs 4", "--nminibatches must divide --num_envs"),
    ("--algorithm ppg --ppg_policy_iterations 32000", "32000 rollouts | 6,468.7 GB"),
    ("--algorithm daac --target_kl 1", "--target_kl 1.0 is not allowed with --algorithm daac"),
    ("--algorithm daac --load_path run", "needs a separate value network"),
    ("--addon nowhere:Mine", "no module nowhere"),
    ("--addon json:JSONEncoder", "not a subclass of train_procgen.Addon"),
    ("--kernel native --depths 8", "--kernel native | multiples of 16"),
    ("--kernel native --precision bfloat16", "--kernel native | float32"),
    ("--lr nan", "--lr nan | finite"),
    ("--lr -1e-3", "--lr -1e-3 | at least 0"),
    ("--dropout 1", "--dropout 1 | below 1"),
    ("--nsteps 2.5", "--nsteps 2.5 | whole"),
    ("--nsteps", "--nsteps | expected one argument"),
    ("--test_worker_interval 1", "--test_worker_interval 1 | no learner"),
    ("--timesteps_per_proc 100", "--timesteps_per_proc 100 | at least 16384"),
    ("--total_timesteps 1e6 --global_timesteps 1e6", "both set the budget"),
    ("--num_envs 1e6 --timesteps_per_proc 1e12", "--num_envs 1000000 | 3,158.5 GB of rollout"),
    ("--load_path nowhere", "--load_path | nowhere | No such file"),
    ("--load_path sb3.zip", "sb3.zip | Stable-Baselines3"),
    ("--log_dir run", "already holds a run | --resume"),
    ("--log_dir sb3.zip/run", "cannot be written"),
    ("--log_dir run --resume --lr 1", "--lr 1.0 (the run has 0.0005)"),
    (f"--log_dir {'x' * 300}", "too long"),
    ("--resume", "--resume needs --log_dir"),
    ("--video_best", "--eval_interval"),
    ("--curriculum plr", "--curriculum plr | --num_levels | unlimited"),
    ("--curriculum plr --num_levels 9 --use_generated_assets", "plr | use_generated_assets"),
    ("--lstm 8 --num_envs 4", "--nminibatches 8 | --num_envs 4 | --lstm"),
    ("--network mlp --dropout 0.1", "--dropout | --network mlp"),
    ("--network mlp --width 2", "--width 2 | --network mlp"),
    ("--network impola", "did you mean impala or impoola?"),
    ("--network idea.py:trunk", "no module idea | without .py"),
    ("--width 1000", "--width 1000 | 4096"),
    ("--normalize_obs", "--normalize_obs | uint8"),
    ("--regularizer l2 drac --regularizer_coef 1", "1 weight(s) | 2 term(s)"),
    ("--network mlp --space_to_depth 2", "--space_to_depth | --network mlp"),
    ("--space_to_depth 3", "--space_to_depth 3 | (64, 64, 3)"),
    ("--load_path run --space_to_depth 2", "--space_to_depth 2 does not fit"),
    ("--load_path run --lstm 8", "--lstm 8 does not fit"),
    ("--env_name CartPol-v1", "CartPol-v1 | CartPole"),
    ("--env_name CartPole-v1 --distribution_mode easy", "--distribution_mode | Gymnasium"),
    ("--env_name CartPole-v1 --preset hard-all", "--preset hard-all | Procgen"),
    ("--env_name CartPole-v1 --network impala", "--network impala | use mlp"),
    ("--env_name CartPole-v1 --regularizer drac", "drac crops images"),
    ("--env_name CartPole-v1 --load_path run", "(64, 64, 3) | (4,)"),
]
REFUSALS = [
    *(("train", *case) for case in TRAIN),
    ("evaluate", "", "give the path"),
    ("evaluate", "caf\udce9", "caf\\xe9 | not UTF-8"),
    ("evaluate", "nowhere", "nowhere | No such file"),
    ("evaluate", "empty", "no whole checkpoint"),
    ("evaluate", "run --episodes 0", "--episodes 0 | from 1 to"),
    ("evaluate", "run --distribution_mode memory", "memory | starpilot"),
    ("evaluate", "run --json no/x.json", "--json no/x.json | no folder"),
    ("evaluate", "run --csv run/progress.csv", "belongs to a run"),
    ("evaluate", "run --csv /dev/null", "not a regular file"),
    ("evaluate", "--use_backgrounds run", "--use_backgrounds run | true or false"),
    ("evaluate", "x" * 300, "too long"),
    ("evaluate", "run --csv x --json x", "the file of --json"),
    ("dropout", "run --rates 0.1 1.5", "--rates 0.1 1.5 | below 1"),
    ("dropout", "run --plot x.bmp", ".png"),
    ("render", "run --output x.avi", "x.avi | .mp4 or .gif"),
    ("render", "run --grid 9x9", "9x9 | 1 to 8"),
    ("render", "run --level 2147483647", "--level 2147483647"),
    ("render", "run --network os:getcwd", "--network os:getcwd is not needed"),
    ("graph", "nowhere", "nowhere | No such file"),
    ("graph", "run --output x.bmp", "x.bmp | .png"),
    ("graph", "run --csv run/config.json", "belongs to a run"),
    ("graph", "--distribution_mode memory", "memory | easy with | hard with"),
]


@pytest.mark.parametrize(("name", "line", "words"), REFUSALS, ids=lambda text: ascii(text)[1:40])
def test_bad_input_is_refused_by_name(refused, name, line, words):
    message = refused(name, line)
    assert all(part in message for part in words.split(" | ")), message


@pytest.mark.process
def test_all_of_them_come_before_tensorflow_loads(home):
    lines = json.dumps([(name, shlex.split(line)) for name, line, _ in REFUSALS])
    argv = python(PROGRAMS / "in_turn.py", 2, lines)
    result = run(argv, cwd=home, env=without_tensorflow(home.parent))
    assert len(result.stderr.splitlines()) == len(REFUSALS)


@pytest.mark.process
@pytest.mark.parametrize(
    ("line", "words"),
    [("--gamma 2", "--gamma 2"), ("--preset easy-all", "3 learners"), ("--log_dir run", "holds")],
)
def test_under_mpiexec_one_rank_speaks(refused, line, words):
    assert words in refused("train", line, ranks=3)


@pytest.mark.skipif(has_gpu_driver(), reason="this host has a GPU")
def test_a_missing_gpu(refused):
    assert "no GPU" in refused("train", "--device gpu")
    assert "no GPU" in refused("evaluate", "run --device gpu:1")


@pytest.mark.process
def test_a_name_that_the_locale_cannot_spell(refused, home):
    study = 'log_dir = "logs"\ngames = "maze"\nseeds = [0]\n[methods."é"]'
    (home / "study.toml").write_text(study, "utf-8")
    ascii_only = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    assert "set PYTHONUTF8=1" in refused("sweep", "study.toml", **ascii_only)


@pytest.mark.process
def test_a_launcher_from_another_mpi(refused):
    pmix = {"PMIX_RANK": "0", "PMIX_NAMESPACE": "job", "PRTE_LAUNCHED": "1"}
    message = refused("train", "", OMPI_COMM_WORLD_SIZE="4", OMPI_COMM_WORLD_RANK="0", **pmix)
    assert "started 4 ranks" in message and "another MPI" in message


@pytest.mark.process
def test_help_is_shown_once_without_tensorflow(tmp_path):
    names = ["train", "evaluate", "dropout", "render", "graph", "sweep", "shrink", "check"]
    lines = json.dumps([(name, ["--help"]) for name in names])
    result = run(
        python(PROGRAMS / "in_turn.py", 0, lines, ranks=2), env=without_tensorflow(tmp_path)
    )
    usages = [line for line in result.stdout.splitlines() if line.startswith("usage:")]
    assert all(name in usage for name, usage in zip(names, usages, strict=True))


@pytest.mark.process
def test_the_console_script_lists_its_commands():
    assert "evaluate" in run([SCRIPT]).stdout
    assert "did you mean train?" in run([SCRIPT, "trian"], 2).stderr
