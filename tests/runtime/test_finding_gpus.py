"""Finding GPUs, or saying why not, beside a stand-in for NVIDIA's driver."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest
from support import CARTPOLE, PROGRAMS, ROOT, call, command, run

from train_procgen.errors import RunError, UsageError
from train_procgen.runtime import cuda, gpus
from train_procgen.runtime.backend import tf
from train_procgen.runtime.gpus import Gpu

WITH_EXTRA = ROOT / ".venv-gpu" / "bin"
needs_the_extra = pytest.mark.skipif(not WITH_EXTRA.exists(), reason="`make test-full` installs it")
pytestmark = pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")


@pytest.fixture(scope="module")
def driver(tmp_path_factory):
    folder = tmp_path_factory.mktemp("driver")
    for name in ("libcuda.so.1", "libnvidia-ml.so.1"):
        source = PROGRAMS / "stand_in_driver.c"
        subprocess.run(["cc", "-shared", "-fPIC", "-o", folder / name, source], check=True)
    return folder


def beside(driver, **cards):
    env = {name: value for name, value in os.environ.items() if name != "CUDA_VISIBLE_DEVICES"}
    return env | {"LD_LIBRARY_PATH": str(driver)} | {f"STAND_IN_{k}": str(cards[k]) for k in cards}


def choose(driver, ranks=1, settings=None, **cards):
    argv = [WITH_EXTRA / "mpiexec", "-np", str(ranks), WITH_EXTRA / "python"]
    argv += [PROGRAMS / "choose_device.py", json.dumps(settings or {})]
    result = run(argv, env=beside(driver, **cards))
    return json.loads(result.stdout), result.stderr


@pytest.mark.process
@pytest.mark.skipif(bool(cuda.find_spec("nvidia")), reason="the gpu extra is installed")
def test_a_driver_without_the_extra_gets_a_warning_that_names_the_library(driver, tmp_path):
    flags = (*CARTPOLE, "--total_timesteps", 32, "--log_dir", tmp_path)
    [warning] = run(command("train", *flags), env=beside(driver)).stderr.splitlines()
    assert warning.startswith("warning: ") and "computes on its CPU" in warning
    assert "libcusolver.so.11" in warning and 'pip install ".[gpu]"' in warning


@pytest.fixture
def stand_in(driver, monkeypatch):
    """Load the driver by its path, where TensorFlow cannot see it, and describe its cards."""
    monkeypatch.setattr(cuda, "_driver", lambda: cuda._library(str(driver / "libcuda.so.1")))
    monkeypatch.setattr(cuda, "cards", cuda.cards.__wrapped__)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    return lambda **cards: [monkeypatch.setenv(f"STAND_IN_{k}", str(v)) for k, v in cards.items()]


@pytest.mark.parametrize(
    ("cards", "words"), [({"ERROR": 803}, "CUDA_ERROR_STAND_IN"), ({"COUNT": 0}, "with --gpus")]
)
def test_a_driver_that_shows_no_gpu_is_explained(stand_in, tmp_path, cards, words):
    stand_in(**cards)
    assert words in call("train", "--device", "gpu", code=2, cwd=tmp_path).stderr


@pytest.mark.parametrize(
    ("cards", "words"),
    [({"CAPABILITY": 52}, "5.2, and TensorFlow needs 6.0"), ({"VERSION": 11040}, "CUDA 11.4")],
)
def test_an_old_card_or_driver_is_explained(stand_in, cards, words):
    assert cuda.why_unusable(cuda.cards()[0], ["sm_60", "compute_90"]) is None
    stand_in(**cards)
    assert words in cuda.why_unusable(cuda.cards()[0], ["sm_60", "compute_90"])


def test_a_ptxas_that_would_abort_on_blackwell_is_found_beforehand(stand_in, monkeypatch, tmp_path):
    ptxas = tmp_path / "ptxas"
    monkeypatch.setattr(cuda, "_ptxas_of_extra", lambda: ptxas)
    for capability, release, is_refused in (
        (120, 12.5, True),
        (120, 12.9, False),
        (90, 12.5, False),
    ):
        ptxas.write_text(f"#!/bin/sh\necho Cuda compilation tools, release {release}, V")
        ptxas.chmod(0o755)
        stand_in(CAPABILITY=capability)
        why = cuda.why_unusable(cuda.cards()[0], ["sm_60", "compute_90"])
        assert "nvidia-cuda-nvcc-cu12>=12.8" in why if is_refused else why is None


@pytest.mark.parametrize(
    ("cards", "cudnn", "cure"),
    [
        ({"VERSION": 12020}, (9, 24), "driver 555"),
        ({"VERSION": 12020, "CAPABILITY": 80}, (9, 5), "nvidia-cudnn-cu12>=9.24"),
        ({"CAPABILITY": 70}, (9, 10), "use a newer GPU"),
        ({"MODE": 3}, (9, 24), "a GPU of its own"),
    ],
)
def test_a_failure_on_a_gpu_has_tensorflows_message_and_the_cure_that_applies(
    stand_in, monkeypatch, cards, cudnn, cure
):
    def fail(*_):
        raise tf.errors.InternalError(None, None, "Autotuner could not find any supported configs")

    stand_in(**cards)
    monkeypatch.setattr(cuda, "_cudnn_version", lambda: cudnn)
    monkeypatch.setattr(gpus, "card_of", lambda _: cuda.cards()[0])
    monkeypatch.setattr(tf.nn, "conv2d", fail)
    with pytest.raises(RunError) as failure, gpus.explaining_failures(""):
        gpus.try_convolution("/device:CPU:1")
    _, *causes, last = str(failure.value).splitlines()
    assert "Autotuner could not" in str(failure.value) and "--device cpu" in last
    assert len(causes) == 2 and cure in causes[0]


@pytest.mark.xla
def test_the_trial_convolution_passes_unless_it_is_wrong(monkeypatch):
    gpus.try_convolution("/device:CPU:1")
    monkeypatch.setattr(tf.nn, "relu", lambda x: 1.01 * x)
    with pytest.raises(RunError, match="wrongly"):
        gpus.try_convolution("/device:CPU:1")


def test_the_microbatch_is_the_largest_even_part_that_fits():
    def size(gigabytes, ranks=1, learners=1, runs=1):
        gpu = Gpu("", cuda.Card("The card", (9, 0), int(gigabytes * 1e9)), ranks, learners, runs)
        return gpu.microbatch_size(8192, 1.78e6, 0.8e9)

    assert [size(80), size(16), size(8), size(16, 4, 2)] == [None, 4096, 2731, 2731]
    assert size(32, runs=4) == size(8)
    with pytest.raises(UsageError, match=r"The card has 1\.5 GB, too little for 1 rank"):
        size(1.5)


@needs_the_extra
@pytest.mark.slow
class TestWithTheExtra:
    def test_tensorflow_lists_a_gpu_once_we_have_loaded_it(self, driver):
        count = "import tensorflow as tf; print(len(tf.config.list_physical_devices('GPU')))"
        script = f"from train_procgen import Addon; {count}"
        assert run([WITH_EXTRA / "python", "-c", script], env=beside(driver)).stdout == "1\n"

    def test_ranks_take_the_gpus_in_turn_and_share_the_cores(self, driver):
        ranks, warnings = choose(driver, 3, {"precision": "tf32"}, COUNT=2, GIB=4)
        assert [(r["visible"], r["threads"]) for r in ranks] == [(["0"], 4), (["1"], 4), (["0"], 4)]
        assert [r["microbatch_size"] for r in ranks] == [1024, 1024, None]
        assert {(r["device"], r["xla"], r["precision"]) for r in ranks} == {
            ("/device:GPU:0", True, "tf32")
        }
        assert Path(ranks[0]["flags"].split('"')[1], "bin", "ptxas").exists() and not warnings

    def test_a_second_trunk_and_a_second_pass_each_halve_the_microbatch(self, driver):
        settings = {"value_network": "separate", "regularizer": ["drac"]}
        [rank], _ = choose(driver, settings=settings, GIB=8)
        assert rank["microbatch_size"] == 683

    def test_an_exclusive_card_goes_to_a_learner_and_the_test_worker_gets_the_cpu(self, driver):
        ranks, warnings = choose(driver, 3, {"precision": "tf32"}, COUNT=2, MODE=3)
        assert [r["visible"] for r in ranks] == [["0"], ["1"], []] and not warnings
        assert (ranks[2]["kernel"], ranks[2]["precision"]) == ("native", "float32")
        argv = [WITH_EXTRA / "mpiexec", "-np", "2", WITH_EXTRA / "train-procgen", "check"]
        assert "exclusive-process" in run(argv, 2, env=beside(driver, MODE=3)).stderr

    def test_a_gpu_that_cannot_compute_ends_the_run_before_it_trains(self, driver, tmp_path):
        argv = [WITH_EXTRA / "train-procgen", "train", "--log_dir", tmp_path / "run"]
        shown = run(argv, 1, env=beside(driver)).stderr
        assert "TensorFlow failed on Stand-in, and says: " in shown and "--device cpu" in shown
        assert "Traceback" not in shown and not (tmp_path / "run" / "config.json").exists()

    def test_device_cpu_hides_the_gpus(self, driver):
        ranks, warnings = choose(driver, 3, {"device": "cpu"})
        assert [(r["visible"], r["threads"]) for r in ranks] == [([], 6), ([], 6), ([], 2)]
        assert not warnings

    def test_a_card_that_cudnn_has_dropped(self, driver):
        [rank], warning = choose(driver, CAPABILITY=70)
        assert rank["device"] == "/device:CPU:0" and "nvidia-cudnn-cu12==9.10.*" in warning
        [rank], _ = choose(driver, settings={"device": "gpu"}, CAPABILITY=70)
        assert "compute capability 7.0" in rank["error"]

    def test_tf32_needs_tensor_cores_that_have_it(self, driver):
        [rank], _ = choose(driver, settings={"precision": "tf32"}, CAPABILITY=75)
        assert "8.0 or later" in rank["error"]
