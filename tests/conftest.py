import gc
import os

import joblib
import pytest
import support
from hypothesis import settings
from reference import seeded_weights
from support import train

from train_procgen.networks.spec import NetworkSpec
from train_procgen.runtime.backend import load_tensorflow
from train_procgen.storage.checkpoint import Checkpoint, write_checkpoint

os.environ["CUDA_VISIBLE_DEVICES"] = ""  # exact results are a promise for CPUs
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")


def pytest_itemcollected(item):
    if item.name.endswith("[xla]"):
        item.add_marker("xla")


def pytest_collection_finish():
    # As in a command's own process, whichever test is the first to run an operation.
    load_tensorflow().config.threading.set_intra_op_parallelism_threads(1)
    gc.freeze()  # or every full collection walks all of TensorFlow's objects


def pytest_sessionfinish():
    support.shared_jobs.close()


def pytest_runtest_setup(item):
    support.may_start_processes = any(map(item.get_closest_marker, ("process", "slow")))


@pytest.fixture(autouse=True)
def one_core(monkeypatch):
    """Each stream traces the network anew, so tests in this process use one. Subprocesses don't."""
    monkeypatch.setattr(joblib, "cpu_count", lambda: 1)


@pytest.fixture(scope="session")
def seeded_checkpoint(tmp_path_factory):
    path = tmp_path_factory.mktemp("seeded") / "weights.safetensors"
    write_checkpoint(path, Checkpoint(NetworkSpec(), seeded_weights()))
    return path


@pytest.fixture(scope="session")
def small_checkpoint(tmp_path_factory):
    """The depths of `TINY` with a narrow dense layer, for tests that write many checkpoints."""
    spec = NetworkSpec(depths=(2, 2), latent=8)
    path = tmp_path_factory.mktemp("small") / "small.safetensors"
    write_checkpoint(path, Checkpoint(spec, seeded_weights(spec), trained_on=[]))
    return path


@pytest.fixture(scope="session")
def full_flags():
    """Everything that has state to resume: a test worker, dropout and evaluation."""
    evaluation = ["--eval_interval", "3", "--eval_episodes", "3"]
    return ["--test_worker_interval", "3", "--dropout", "0.1", *evaluation]


@pytest.fixture(scope="session")
def full_run(tmp_path_factory, full_flags):
    """Twelve uninterrupted updates of two learners and a test worker. Not to be changed."""
    folder = tmp_path_factory.mktemp("full") / "a run [é]"
    flags = [*full_flags, "--save_interval", "4", "--video_best"]
    result = train(folder, 12, *flags, ranks=3)
    (folder.parent / "stdout").write_text(result.stdout)
    (folder.parent / "stderr").write_text(result.stderr)
    return folder
