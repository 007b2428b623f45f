"""Slow checks of the promise never to lose a run. Each prints its figures."""

import gc
import random
import time

import numpy as np
import psutil
import pytest
from support import (
    alive,
    assert_same_run,
    events,
    family,
    kill,
    needs_procgen,
    ranks_of,
    rows,
    run,
    started,
    training,
    wait_until,
)

from train_procgen.evaluation.episodes import make_episode_env
from train_procgen.evaluation.levels import LevelSet, plan_episodes
from train_procgen.settings.environment import EnvConfig

pytestmark = [needs_procgen, pytest.mark.slow, pytest.mark.usefixtures("all_cores")]


def usage(process):
    return process.memory_info().rss / 1e6, process.num_threads(), process.num_fds()


def test_twenty_kills_change_nothing(tmp_path, small_checkpoint):
    updates, rng = 160, random.Random(0)
    flags = (
        *("--load_path", small_checkpoint, "--test_worker_interval", 4, "--dropout", 0.1),
        *("--eval_interval", 10, "--eval_episodes", 3, "--save_interval", 2, "--resume"),
        *("--keep_checkpoints", 2),
    )
    whole, killed = tmp_path / "whole", tmp_path / "killed"
    run(training(whole, updates, *flags, ranks=4))

    def saving():
        return any((killed / "checkpoints").glob(".*.partial"))

    in_mid_save = 0
    for attempt in range(20):
        goal = len(rows(killed / "progress.csv")) + rng.randint(1, 5)
        with started(training(killed, updates, *flags, ranks=4)) as job:
            wait_until(
                lambda goal=goal: len(rows(killed / "progress.csv")) >= goal, job, pause=0.005
            )
            processes, ranks = family(job), ranks_of(job)
            if attempt % 3 == 0:
                wait_until(saving, job, pause=0)
                ranks[0].kill()
            else:
                time.sleep(rng.uniform(0, 0.1))
                kill(rng.choice([[job], [ranks[0].parent()], [rng.choice(ranks)], ranks]))
            assert job.wait(30) != 0
            wait_until(lambda processes=processes: not alive(processes), seconds=30)
        in_mid_save += saving()
    run(training(killed, updates, *flags, ranks=4))
    print(f"20 kills, {in_mid_save} of them in mid-save")
    assert in_mid_save > 0
    assert_same_run(killed, whole)
    assert events(killed / "tensorboard" / "train", "loss/value_loss") == events(
        whole / "tensorboard" / "train", "loss/value_loss"
    )


def test_a_soak_of_2000_updates_stays_flat(tmp_path, small_checkpoint):
    flags = (
        *("--load_path", small_checkpoint, "--dropout", 0.1, "--eval_interval", 50),
        *("--eval_episodes", 4, "--video_best", "--save_interval", 10, "--keep_checkpoints", 2),
    )
    samples = []
    with started(training(tmp_path, 2000, *flags)) as job:
        process = psutil.Process(job.pid)
        for line in job.stdout:
            if line.startswith("update") and len(samples) < 1990:
                samples.append(usage(process))
        assert job.wait() == 0
    early, late = np.median(samples[400:600], axis=0), np.median(samples[-200:], axis=0)
    videos = len(list((tmp_path / "videos").iterdir()))
    print(f"MB, threads, files: {early} near update 500, {late} near 1,900; {videos} videos")
    assert late[0] < early[0] + 30 and (late[1:] <= early[1:]).all()


def test_500_environments_opened_and_closed_stay_flat():
    tasks = plan_episodes(LevelSet("chosen", EnvConfig(env_name="coinrun,starpilot")), 550, 0)
    samples = []
    for index, task in enumerate(tasks):
        games = make_episode_env(task, render=index % 5 == 0)
        games.step(np.zeros(1))
        games.close()
        if index in (49, 549):
            gc.collect()
            samples.append(usage(psutil.Process()))
    print(f"MB, threads, files: {samples[0]} after 50 cycles, {samples[1]} after 500 more")
    assert samples[1][0] < samples[0][0] + 10 and samples[1][1:] == samples[0][1:]
