"""Installed outside the checkout, the command trains."""

import os
import sys

import pytest
from support import ROOT, TINY, needs_procgen, rows, run

pytestmark = [needs_procgen, pytest.mark.slow]


def test_from_a_wheel_from_a_git_url_and_without_a_compiler(tmp_path):
    run([sys.executable, "-m", "venv", tmp_path / "venv"])
    tools, url = tmp_path / "venv" / "bin", f"git+{ROOT.as_uri()}"
    run([tools / "pip", "wheel", "--no-deps", "--wheel-dir", tmp_path, url])
    wheel, env = (
        next(tmp_path.glob("*.whl")),
        {k: v for k, v in os.environ.items() if k != "PYTHONPATH"},
    )
    for name, source, more in (
        ("wheel", wheel, {}),
        ("git", url, {}),
        ("plain", url, {"CC": "false"}),
    ):
        run([tools / "pip", "install", source], env=env | more)
        train = [tools / "train-procgen", "train", *TINY, "--total_timesteps", "64"]
        argv = [tools / "mpiexec", "-np", "2", *train, "--depths", "16", "16", "--log_dir", name]
        shown = run(argv, cwd=tmp_path, env=env).stdout
        assert ("it was not compiled" if name == "plain" else "kernel        native") in shown
        assert len(rows(tmp_path / name / "progress.csv")) == 2
        run([tools / "pip", "uninstall", "--yes", "train-procgen"], env=env)
