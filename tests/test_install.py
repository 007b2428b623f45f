"""Installed outside the checkout, on the oldest and the newest Python, the commands work."""

import json
import os
import shutil
import sys
from functools import cache

import numpy as np
import pytest
from support import PROGRAMS, ROOT, TINY, assert_same_run, cut_back, needs_procgen, rows, run

CONDA = next(filter(None, map(shutil.which, ("micromamba", "mamba", "conda"))), None)
URL = f"git+{ROOT.as_uri()}"
CLEAN = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
FLAGS = [*TINY, "--env_name", "maze,starpilot", "--depths", "16", "16", "--curriculum", "plr"]


@pytest.fixture(scope="module")
def tools_of(tmp_path_factory):
    """For a version of Python: the programs' folder of an environment with our wheel in it."""

    @cache
    def install(version):
        folder = tmp_path_factory.mktemp(f"python-{version}")
        tools, wanted = folder / "env" / "bin", (f"python={version}", "pip")
        run([CONDA, "create", "-y", "-p", tools.parent, "-c", "conda-forge", *wanted])
        run([tools / "pip", "wheel", "--no-deps", "--wheel-dir", folder, URL], env=CLEAN)
        run([tools / "pip", "install", *folder.glob("*.whl")], env=CLEAN)
        return tools

    return install


def command(tools, folder, *arguments, ranks=1):
    argv = [tools / "mpiexec", "-np", ranks, tools / "train-procgen", *arguments]
    return run(list(map(str, argv)), cwd=folder, env=CLEAN)


def train(tools, folder, name, updates):
    flags = ("--timesteps_per_proc", 32 * updates, "--save_interval", 1, "--resume")
    return command(tools, folder, "train", *FLAGS, *flags, "--log_dir", name, ranks=2)


@needs_procgen
@pytest.mark.slow
@pytest.mark.xdist_group("installations")
@pytest.mark.skipif(not CONDA, reason="needs micromamba, mamba or conda")
class TestInstalled:
    @pytest.mark.parametrize("version", ["3.10", "3.13"])
    def test_from_a_wheel_and_from_a_git_url(self, tools_of, tmp_path, version):
        tools = tools_of(version)
        for name in ("wheel", "git"):
            if name == "git":
                run([tools / "pip", "install", "--force-reinstall", "--no-deps", URL], env=CLEAN)
            assert "kernel        native" in train(tools, tmp_path, name, 3).stdout
            cut = cut_back(tmp_path / name, 1, tmp_path / f"{name}-cut")
            assert not train(tools, tmp_path, cut, 3).stderr
            assert_same_run(tmp_path / name, cut)
            command(tools, tmp_path, "evaluate", name, "--episodes", 2, "--json", f"{name}.json")
            results = json.loads((tmp_path / f"{name}.json").read_text())["results"]
            assert [result["episodes"] for result in results] == [2, 2]
        command(tools, tmp_path, "render", "git", "--env_name", "starpilot", "--episodes", 1)
        assert (tmp_path / "agent.mp4").stat().st_size > 10_000

    def test_a_run_goes_on_under_the_other_builds_of_procgen(self, tools_of, tmp_path):
        for updates, version in enumerate(("3.10", "3.13", "3.10"), 1):
            shown = train(tools_of(version), tmp_path, "run", updates).stderr
            assert ("not exact: python changes" in shown and "procgen" in shown) == (updates > 1)
            assert "restart" not in shown
        assert len(rows(tmp_path / "run" / "progress.csv")) == 3

    @pytest.mark.parametrize("version", ["3.10", "3.13"])
    def test_the_builds_play_the_same_games_from_each_others_states(
        self, tools_of, tmp_path, version
    ):
        here, there, back = (tmp_path / name for name in ("here", "there", "back"))
        run([sys.executable, PROGRAMS / "play_games.py", here])
        run([tools_of(version) / "python", PROGRAMS / "play_games.py", there, here], env=CLEAN)
        run([sys.executable, PROGRAMS / "play_games.py", back, there])
        shares = {}
        for path in sorted(here.iterdir()):
            ours, theirs, again = (np.load(folder / path.name) for folder in (here, there, back))
            for name in ("rewards", "dones", "levels"):
                assert ours[name].tobytes() == theirs[name].tobytes() == again[name].tobytes()
            shares[path.stem] = float((ours["frames"] != theirs["frames"]).any(-1).mean())
        print({case: f"{share:.3%}" for case, share in shares.items() if share})
        assert len(shares) == 32 and max(shares.values()) < 0.01
        for folder in (here, there, back):
            shutil.rmtree(folder)

    def test_the_notebook(self, tools_of, tmp_path):
        tools, folder = tools_of("3.13"), tmp_path / "clone" / "examples"
        run([tools / "pip", "uninstall", "--yes", "train-procgen"], env=CLEAN)
        run([tools / "pip", "install", "nbclient", "ipykernel"], env=CLEAN)
        run(["git", "clone", ROOT, folder.parent])
        run([tools / "jupyter-execute", "--inplace", "quickstart.ipynb"], cwd=folder, env=CLEAN)
        cells = json.loads((folder / "quickstart.ipynb").read_text())["cells"]
        _, check, training, plot, video = (str(c["outputs"]) for c in cells if "outputs" in c)
        assert "All agree" in check and "update 8/8" in training
        assert "image/png" in plot and "data:video/mp4;base64" in video

    def test_without_a_compiler(self, tools_of, tmp_path):
        tools = tools_of("3.10")
        install = [
            tools / "pip",
            "install",
            "--force-reinstall",
            "--no-deps",
            "--no-cache-dir",
            URL,
        ]
        run(install, env=CLEAN | {"CC": "false"})
        assert "it was not compiled" in train(tools, tmp_path, "plain", 1).stdout
        run(install, env=CLEAN)


@pytest.mark.process
def test_make_finds_a_supported_python_or_says_how_to_get_one(tmp_path):
    def make(*arguments, code=0):
        argv = [shutil.which("make"), "-C", ROOT, f"VENV={tmp_path}/venv", *arguments]
        return run(argv, code, env={"PATH": str(tmp_path), "HOME": str(tmp_path)}).stdout

    (tmp_path / "python3").write_text("#!/bin/sh\nexit 1")  # as a version that is too new does
    (tmp_path / "python3").chmod(0o755)
    assert "uv python install 3.13" in make("demo", code=2)
    (tmp_path / "python3.12").symlink_to(os.path.realpath(sys.executable))
    assert "python3.12 -m venv" in make("--dry-run", "demo")
