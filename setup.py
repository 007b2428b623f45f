"""Compiles the CPU kernel, once for each instruction set. pyproject.toml has everything else.

The results are plain shared libraries that are loaded with ctypes. They are optional: without a C
compiler the package still installs, and trains on TensorFlow's operations.
"""

import platform
from pathlib import Path

from setuptools import Extension, setup

KERNEL = Path("train_procgen/networks/kernel")
# Python's own flags include -fwrapv, which hides the loops' lengths from the compiler.
FLAGS = ["-O3", "-g0", "-std=gnu11", "-ffp-contract=fast", "-fno-wrapv", "-fvisibility=hidden"]
BUILDS = {"portable": []}
if platform.machine() == "x86_64":
    BUILDS |= {"avx2": ["-mavx2", "-mfma"], "avx512": ["-mavx512f", "-mavx512dq", "-mfma"]}

setup(
    ext_modules=[
        Extension(
            f"train_procgen.networks.kernel._{name}",
            [str(KERNEL / "stage.c")],
            depends=sorted(map(str, KERNEL.glob("*.h"))),
            extra_compile_args=FLAGS + flags,
            optional=True,
            py_limited_api=True,
        )
        for name, flags in BUILDS.items()
    ],
    options={"build_ext": {"parallel": 0}},  # the builds share the name of one object file
)
