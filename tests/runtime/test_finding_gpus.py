"""Finding GPUs, or saying why not, beside a stand-in for NVIDIA's driver."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest
from support import CARTPOLE, PROGRAMS, ROOT, call, command, run

from train_procgen.errors import UsageError
from train_procgen.runtime import cuda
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


def test_the_microbatch_is_the_largest_even_part_that_fits():
    def size(gigabytes, ranks=1, learners=1, minibatch=8192):
        gpu = Gpu("", cuda.Card("The card", (9, 0), int(gigabytes * 1e9)), ranks, learners)
        return gpu.microbatch_size(minibatch, 1.78e6, 0.8e9)

    assert [size(80), size(16), size(8), size(16, 4, 2)] == [None, 4096, 2731, 2731]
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

    def test_device_cpu_hides_the_gpus(self, driver):
        ranks, warnings = choose(driver, 3, {"device": "cpu"})
        assert [(r["visible"], r["threads"]) for r in ranks] == [([], 6), ([], 6), ([], 2)]
        assert not warnings

    def test_a_card_that_cudnn_has_dropped(self, driver):
        [rank], warning = choose(driver, CAPABILITY=70)
        assert rank["device"] == "/device:CPU:0" and "nvidia-cudnn-cu12<9.11" in warning
        [rank], _ = choose(driver, settings={"device": "gpu"}, CAPABILITY=70)
        assert "compute capability 7.0" in rank["error"]

    def test_tf32_needs_tensor_cores_that_have_it(self, driver):
        [rank], _ = choose(driver, settings={"precision": "tf32"}, CAPABILITY=75)
        assert "8.0 or later" in rank["error"]
