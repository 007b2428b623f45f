"""Real games into real files, decoded again."""

import shutil

import av
import numpy as np
import pytest
from PIL import Image
from studies import write_run
from support import (
    ROOT,
    STORED_RUN,
    call,
    command,
    latest,
    needs_procgen,
    rows,
    started,
    wait_until,
)
from toys import make_agent

from train_procgen.envs.factory import make_env
from train_procgen.evaluation.actors import Actor, play_episodes
from train_procgen.evaluation.episodes import make_episode_env
from train_procgen.evaluation.levels import LevelSet, plan_episodes
from train_procgen.evaluation.video import Take, record_video
from train_procgen.networks.spec import NetworkSpec
from train_procgen.settings.environment import EnvConfig
from train_procgen.settings.evaluation import AgentConfig, RenderConfig

pytestmark = needs_procgen
TASKS = plan_episodes(LevelSet("chosen", EnvConfig(env_name="bigfish")), 6, 0)


@pytest.fixture(scope="module")
def agent():
    return make_agent(spec=NetworkSpec(depths=(2, 2), latent=4))


def decode(path):
    with av.open(str(path)) as film:
        return [frame.to_ndarray(format="rgb24").astype(int) for frame in film.decode(video=0)]


def distance(first, second):
    return np.abs(first - second).mean()


@pytest.mark.learning
def test_a_plain_video_is_the_episodes_frames_and_no_others(tmp_path, agent):
    path = tmp_path / "a:b.mp4"
    takes = [Take(Actor(agent.worker.policy), task) for task in TASKS[:2]]
    episodes = record_video(takes, RenderConfig(plain=True, episodes=2), path)
    assert episodes == play_episodes(TASKS[:2], Actor(agent.worker.policy))
    frames, cut = decode(path), episodes[0].length
    assert len(frames) == cut + episodes[1].length and frames[0].shape == (512, 512, 3)
    starts = [make_episode_env(task, render=True).env.get_info()[0]["rgb"] for task in TASKS[:2]]
    assert distance(frames[0], starts[0]) < 4 and distance(frames[cut], starts[1]) < 4
    assert distance(frames[cut - 1], frames[cut - 2]) < distance(frames[cut - 1], starts[0])
    with av.open(str(path)) as film:
        stream = film.streams.video[0]
        assert (stream.codec.name, stream.pix_fmt, stream.average_rate) == ("h264", "yuv420p", 15)
    assert path.read_bytes().index(b"moov") < path.read_bytes().index(b"mdat")


def test_a_grid_as_gif(tmp_path, agent):
    config = RenderConfig(output="grid.gif", grid="2x3")
    actor = Actor(agent.worker.policy, AgentConfig(max_steps=15))
    record_video([Take(actor, task) for task in TASKS], config, tmp_path / "grid.gif")
    frames = decode(tmp_path / "grid.gif")
    assert (len(frames), frames[0].shape) == (15, (680, 1020, 3))
    assert distance(frames[0][:340, :340], frames[0][340:, 680:]) > 4
    with av.open(str(tmp_path / "grid.gif")) as film:
        assert film.duration / av.time_base == pytest.approx(1, abs=0.02)


@pytest.mark.long
def test_each_cell_of_several_runs_shows_what_a_video_of_that_run_alone_shows(tmp_path):
    runs, levels = tmp_path / "runs", (7, 9)
    size = ("--num_envs", 2, "--nsteps", 4, "--nminibatches", 1, "--timesteps_per_proc", 8)
    game = ("--env_name", "starpilot", "--distribution_mode", "easy", "--seed", 0)
    call("train", "--log_dir", runs / "barely", *game, *size)  # on the other run's network
    shutil.copytree(ROOT / "logs" / "reference" / "starpilot", runs / "trained")
    flags = ("--max_steps", 12, "--plain", "--frames")
    chosen = ("--levels", *levels)
    shown = call("render", runs, "--grid", "1x2", *chosen, *flags, tmp_path / "both").stdout
    cells = np.hsplit(np.asarray(Image.open(tmp_path / "both" / "grid-00011.png")), 2)
    for name, level, cell in zip(("barely", "trained"), levels, cells, strict=True):
        alone = call("render", runs / name, "--level", level, *flags, tmp_path / name).stdout
        assert f"{name}: {alone.splitlines()[0]}" in shown
        np.testing.assert_array_equal(cell, Image.open(max((tmp_path / name).iterdir())))
    assert "needs a --grid of 2 cells" in call("render", runs, code=2).stderr


@pytest.mark.process
@pytest.mark.slow
def test_sigterm_leaves_no_partial_file(tmp_path):
    with started(command("render", STORED_RUN, "--episodes", 1000), cwd=tmp_path) as job:
        wait_until(lambda: any(tmp_path.iterdir()), job)
        job.terminate()
        _, err = job.communicate(timeout=30)
    assert (job.returncode, err) == (143, "stopped by SIGTERM\n") and not any(tmp_path.iterdir())


def test_the_command_plays_the_level_asked_for(tmp_path):
    script, stored = ROOT / "eval" / "render.py", STORED_RUN
    flags = ("--level", 12345, "--max_steps", 5, "--output", "vidéo 1.mp4")
    assert "level 12345" in call(script, stored, *flags, cwd=tmp_path).stdout
    [path] = tmp_path.iterdir()
    frames = decode(path)
    assert (len(frames), frames[0].shape) == (5, (512, 832, 3))
    env = EnvConfig(env_name="starpilot", distribution_mode="easy", start_level=12345, num_levels=1)
    [task] = plan_episodes(LevelSet("chosen", env), 1, 0)
    assert (
        distance(frames[0][:, :512], make_episode_env(task, render=True).env.get_info()[0]["rgb"])
        < 4
    )


@pytest.mark.long
def test_it_shows_the_very_episodes_that_evaluate_scored(tmp_path):
    run = shutil.copytree(STORED_RUN, tmp_path / "run")
    flags = ("--seed", 3, "--max_steps", 40)
    outputs = ("--csv", "e.csv", "--json", "e.json", "--trajectories", "t")
    call("evaluate", run, "--episodes", 3, *flags, *outputs, cwd=tmp_path)
    episodes = rows(tmp_path / "e.csv")
    chosen = [episodes[2], episodes[4]]
    levels = ("--levels", *(episode["level"] for episode in chosen))
    how = ("--of_episodes", 3, "--plain", "--frames", "f")
    shown = call("render", run, *levels, *flags, *how, cwd=tmp_path).stdout
    assert shown.count("(as in evaluate --episodes 3)") == 2 and not list(tmp_path.glob("*.mp4"))
    for index, (episode, number) in enumerate(zip(chosen, (2, 1), strict=True)):
        frames = sorted(tmp_path.glob(f"f/{index:02d}-level-{episode['level']}-*.png"))
        assert len(frames) == int(episode["length"])
        env = EnvConfig.pick(latest(run).settings).on_levels(int(episode["level"]), 1)
        game = make_env(env, 1, 0, render=True)
        name = f"0-{episode['levels']}-{number:06d}.npz"
        for action in np.load(tmp_path / "t" / name)["actions"][:-1]:
            game.step(action[None])
        np.testing.assert_array_equal(Image.open(frames[-1]), game.render())
    assert "from stored evaluations" in call("graph", "e.json", cwd=tmp_path).stdout
    assert "needs a --name" in call("evaluate", run, "--store", "--num_levels", 5, code=2).stderr
    shutil.rmtree(run)
    write_run(run, env_name=env.env_name, distribution_mode=env.distribution_mode)
    assert "run was replaced" in call("graph", "e.json", code=2, cwd=tmp_path).stderr
