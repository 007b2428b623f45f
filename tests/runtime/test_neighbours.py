"""Other packages and folders beside ours do no harm."""

import os

import numpy as np
import pytest
from support import needs_procgen, python, run

pytestmark = pytest.mark.process


@pytest.mark.skipif(not np.__version__.startswith("1."), reason="JAX works with NumPy 2")
def test_keras_loads_beside_a_jax_that_needs_numpy_2(tmp_path):
    (tmp_path / "jax").mkdir()
    (tmp_path / "jax" / "__init__.py").write_text("import numpy; numpy.dtypes.StringDType")
    program = "from train_procgen import Addon; import keras; print(keras.layers.Dense(3).units)"
    assert run(python("-c", program), env=os.environ | {"PYTHONPATH": tmp_path}).stdout == "3\n"


@needs_procgen
def test_a_folder_named_procgen_is_not_the_package(tmp_path):
    (tmp_path / "procgen").mkdir()
    program = (
        "from train_procgen.envs.factory import EnvConfig, make_env\n"
        "print(make_env(EnvConfig(), 1, 0).obs.shape)"
    )
    assert run(python("-c", program), cwd=tmp_path).stdout == "(1, 64, 64, 3)\n"
