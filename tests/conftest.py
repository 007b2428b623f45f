import os

import pytest
import support
from hypothesis import settings
from reference import seeded_weights
from support import train

from train_procgen.cli.screen import show_messages
from train_procgen.evaluation.levels import validation_sets
from train_procgen.networks.spec import NetworkSpec
from train_procgen.storage.checkpoint import Checkpoint, write_checkpoint

os.environ["CUDA_VISIBLE_DEVICES"] = ""  # exact results are a promise for CPUs
# Each thread traces the network anew, so every process counts one core. See `all_cores`.
os.environ["LOKY_MAX_CPU_COUNT"] = "1"
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")


def pytest_itemcollected(item):
    if item.name.endswith("[xla]"):
        item.add_marker("xla")
    if item.get_closest_marker("shared_ranks"):  # or every worker would start its own
        item.add_marker("process")
        item.add_marker(pytest.mark.xdist_group("shared_ranks"))


def pytest_collection_modifyitems(items):
    """Start the longest kinds first, so that the workers finish together."""
    kinds = ("shared_ranks", "slow", "process", "xla", "learning", "long")
    items.sort(key=lambda item: [not item.get_closest_marker(kind) for kind in kinds])


def pytest_collection_finish():
    support.prepare_for_many_commands()
    show_messages()


def pytest_sessionfinish():
    support.shared_jobs.close()


def pytest_runtest_setup(item):
    support.may_start_processes = any(map(item.get_closest_marker, ("process", "slow")))


@pytest.fixture
def all_cores(monkeypatch):
    """This process, and those that the test starts, see all cores as they would for a user."""
    monkeypatch.delenv("LOKY_MAX_CPU_COUNT")


@pytest.fixture
def evaluate_as_validation(monkeypatch):
    """In this process, evaluate plays the episodes of --eval_interval, so the scores agree."""
    monkeypatch.setattr("train_procgen.evaluation.targets.level_sets", validation_sets)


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
