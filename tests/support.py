"""Runs the real commands, in this process or under the real mpiexec, and reads what they leave."""

import csv
import gc
import io
import json
import os
import runpy
import shutil
import signal
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout, suppress
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import psutil
import pytest

from train_procgen.runtime.backend import load_tensorflow
from train_procgen.storage.lookup import find_checkpoints

ROOT = Path(__file__).parent.parent
PROGRAMS = ROOT / "tests" / "programs"
STORED_RUN = ROOT / "tests" / "data" / "run-format-1"
MPIEXEC = str(Path(sys.executable).with_name("mpiexec"))
SCRIPT = str(Path(sys.executable).with_name("train-procgen"))
may_start_processes = True  # conftest.py sets it from each test's markers
shared_jobs, _servers = ExitStack(), {}

IS_PORTED = bool(find_spec("procgen_gym"))
needs_procgen = pytest.mark.skipif(
    not (find_spec("procgen") or IS_PORTED), reason="Procgen has no build here"
)

# 32 steps an update.
_SIZES = [
    *("--num_envs", "2", "--nsteps", "16", "--nminibatches", "2", "--noptepochs", "1"),
    *("--seed", "7", "--precision", "float32"),
]
# StarPilot's episodes are short, so some end within a few updates.
TINY = [
    *("--env_name", "starpilot", "--distribution_mode", "easy", "--num_levels", "200"),
    *(*_SIZES, "--depths", "2", "2"),
]
# For new processes whose game is not the subject. Loading Procgen would double their start-up.
CARTPOLE = ["--env_name", "CartPole-v1", *_SIZES]


def users_procgen(*arguments, **options):
    """The class that a user's script would make, under whichever build is installed."""
    module, name = ("procgen_gym", "ProcgenVecEnv") if IS_PORTED else ("procgen", "ProcgenEnv")
    return getattr(import_module(module), name)(*arguments, **options)


def prepare_for_many_commands():
    """Load TensorFlow as a command does, and spare this long-lived process some bookkeeping."""
    tf = load_tensorflow()
    tf.config.threading.set_intra_op_parallelism_threads(1)
    [cpu] = tf.config.list_physical_devices("CPU")  # a second device stands in for a GPU
    tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
    tf.debugging.disable_traceback_filtering()  # it wraps every operation that is traced
    gc.freeze()  # or every full collection walks all of TensorFlow's objects
    gc.set_threshold(20_000)


def call(name, *flags, code=0, cwd=None, ranks=None, variables=None):
    """Run a command, or the script at a path, and check its exit code.

    It runs in this process, or on `ranks` that tests share: mark those tests `shared_ranks`.
    `variables` are added to the environment. A job that must be signalled or must fail on several
    ranks needs processes of its own: see `started` and `run`.
    """
    request = str(name), list(map(str, flags)), cwd and str(cwd), variables or {}
    codes, outs, errs = zip(
        *(_ask(ranks, request) if ranks else [call_here(*request)]), strict=True
    )
    result = SimpleNamespace(stdout="".join(outs), stderr="".join(errs))
    assert set(codes) == {code}, f"exit codes {codes}\n{result.stdout}\n{result.stderr}"
    return result


def _ask(ranks, request):
    if ranks not in _servers or _servers[ranks].poll() is not None:
        argv = python(PROGRAMS / "serve.py", ranks=ranks)
        job = started(argv, stdin=subprocess.PIPE, stderr=None, bufsize=1)
        _servers[ranks] = shared_jobs.enter_context(job)
    _servers[ranks].stdin.write(json.dumps(request) + "\n")
    answer = _servers[ranks].stdout.readline()
    assert answer.startswith("[["), f"the ranks failed: {answer}"
    return json.loads(answer)


def call_here(name, flags, cwd, variables):
    out, err, found = io.StringIO(), io.StringIO(), 0
    signals = (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1, signal.SIGHUP)
    handlers, modules = {number: signal.getsignal(number) for number in signals}, set(sys.modules)
    with pytest.MonkeyPatch.context() as patch, redirect_stdout(out), redirect_stderr(err):
        patch.setattr(sys, "path", [*sys.path])
        patch.chdir(cwd or Path.cwd())
        for variable, value in variables.items():
            patch.setenv(variable, value)
        try:
            if name.endswith(".py"):
                patch.setattr(sys, "argv", [name, *flags])
                runpy.run_path(name, run_name="__main__")
            else:
                import_module(f"train_procgen.{name}").main(flags)
        except SystemExit as ending:
            found = ending.code
        finally:
            for number, handler in handlers.items():
                signal.signal(number, handler)
    is_scratch = cwd and ROOT not in Path(cwd).parents
    for name in sys.modules.keys() - modules if is_scratch else ():  # forget a test's own modules
        if Path(getattr(sys.modules[name], "__file__", None) or "/").parent == Path(cwd):
            del sys.modules[name]
    return found, out.getvalue(), err.getvalue()


def train(folder, updates, *flags, base=TINY, **options):
    """A tiny run, with the options of `call`."""
    budget = ("--timesteps_per_proc", 32 * updates)
    return call("train", *base, *budget, "--log_dir", folder, *flags, **options)


def cut_back(folder, update, copy):
    """Copy a run as a kill would have left it: without the checkpoints after `update`."""
    for path in (shutil.copytree(folder, copy) / "checkpoints").iterdir():
        if not path.stem.isdecimal() or int(path.stem) > update:
            path.unlink()
    return copy


def without_tensorflow(folder):
    """Environment variables under which importing TensorFlow ends the process with code 99."""
    (folder / "trap").mkdir()
    (folder / "trap" / "tensorflow.py").write_text("import os; os._exit(99)")
    return os.environ | {"PYTHONPATH": str(folder / "trap")}


def python(*arguments, ranks=None):
    launcher = [MPIEXEC, "-np", str(ranks)] if ranks else []
    return [*launcher, sys.executable, *map(str, arguments)]


def command(name, *flags, ranks=None):
    return python("-m", f"train_procgen.{name}", *flags, ranks=ranks)


def training(folder, updates, *flags, base=TINY, ranks=None):
    budget = ("--timesteps_per_proc", 32 * updates)
    return command("train", *base, *budget, "--log_dir", folder, *flags, ranks=ranks)


@contextmanager
def started(argv, **options):
    """A job that is killed, with all its ranks, if the test leaves it running."""
    assert may_start_processes, "mark this test with pytest.mark.process"
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(argv, text=True, **pipes | options) as job:
        try:
            yield job
        finally:
            if job.poll() is None:
                kill([*family(job), job])


def run(argv, code=0, **options):
    with started(argv, **options) as job:
        out, err = job.communicate(timeout=900)
    assert job.returncode == code, f"exit code {job.returncode}\n{out}\n{err}"
    return subprocess.CompletedProcess(argv, job.returncode, out, err)


def family(job):
    return psutil.Process(job.pid).children(recursive=True)


def ranks_of(job):
    ranks = [process for process in family(job) if "python" in process.name()]
    return sorted(ranks, key=lambda process: int(process.environ()["PMI_RANK"]))


def kill(processes):
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.kill()


def alive(processes):
    def is_alive(process):
        with suppress(psutil.NoSuchProcess):
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
        return False

    return [process for process in processes if is_alive(process)]


def wait_until(condition, job=None, seconds=300, pause=0.02):
    deadline = time.monotonic() + seconds
    while not condition():
        assert job is None or job.poll() is None, job.communicate()
        assert time.monotonic() < deadline, "timed out"
        time.sleep(pause)


def rows(path):
    if not path.exists():
        return []
    with path.open(newline="") as file:
        return list(csv.DictReader(file))


def timeless(path):
    """A log's rows, as text, without the columns that measure time."""
    times = ("fps", "time/", "misc/time_elapsed")
    return [{k: v for k, v in row.items() if not k.startswith(times)} for row in rows(path)]


def latest(folder):
    return next(find_checkpoints(Path(folder), "latest"))[1]


def assert_same_arrays(first, second):
    assert first.keys() == second.keys()
    for name in first:
        np.testing.assert_array_equal(first[name], second[name], err_msg=name)


def assert_same_run(first, second):
    for log in ("progress.csv", "progress-test.csv"):
        assert timeless(first / log) == timeless(second / log)
    a, b = latest(first), latest(second)
    assert_same_arrays(a.weights, b.weights)
    for ours, theirs in zip(
        *([c.optimizer, *c.other_optimizers.values()] for c in (a, b)), strict=True
    ):
        for slot in ours.keys() - {"step"}:
            assert_same_arrays(ours[slot], theirs[slot])
    assert (a.update, a.progress["best"]) == (b.update, b.progress["best"])


def events(folder, tag):
    """The steps and values of one TensorBoard curve, as TensorBoard reads them."""
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    scalars = EventAccumulator(str(folder), purge_orphaned_data=False).Reload().Scalars(tag)
    return [event.step for event in scalars], [event.value for event in scalars]
