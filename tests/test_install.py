"""Installed outside the checkout, the command trains."""

import sys

import pytest
from support import ROOT, TINY, needs_procgen, rows, run

pytestmark = [needs_procgen, pytest.mark.slow]


def test_from_a_wheel_and_from_a_git_url(tmp_path):
    run([sys.executable, "-m", "venv", tmp_path / "venv"])
    tools, url = tmp_path / "venv" / "bin", f"git+{ROOT.as_uri()}"
    run([tools / "pip", "wheel", "--no-deps", "--wheel-dir", tmp_path, url])
    for name, source in (("wheel", next(tmp_path.glob("*.whl"))), ("git", url)):
        run([tools / "pip", "install", source])
        train = [tools / "train-procgen", "train", *TINY, "--total_timesteps", "64"]
        run([tools / "mpiexec", "-np", "2", *train, "--log_dir", name], cwd=tmp_path)
        assert len(rows(tmp_path / name / "progress.csv")) == 2
        run([tools / "pip", "uninstall", "--yes", "train-procgen"])
