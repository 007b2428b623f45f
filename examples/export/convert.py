"""Convert the episodes of `train-procgen collect` for another program's loader.

    python convert.py dgrl DATASET FOLDER      gen_dgrl: a file for each episode
    python convert.py lapo DATASET FOLDER      LAPO: files of --chunk steps, across episodes
    python convert.py minari DATASET ID        Minari: a dataset such as procgen/maze-v0

This needs NumPy, and Minari for the last. It does not need train-procgen. Frames stay lossless.
Procgen never draws an episode's last frame, so the frame before it is repeated in its place.
"""

import argparse
import json
import sys
import time
from itertools import islice
from pathlib import Path

import numpy as np


def episodes(folder):
    """Read one episode at a time, so that a dataset of any size fits in memory."""
    description = Path(folder, "dataset.json")
    if description.exists() and "episodes" not in json.loads(description.read_text()):
        sys.exit(f"error: {folder} is not finished: run the same collect command again")
    if not (paths := sorted(Path(folder).glob("[!.]*.npz"))):
        sys.exit(f"error: there is no episode in {folder}")
    for path in paths:
        with np.load(path) as arrays:
            yield dict(arrays)


def with_last_frame(episode):
    return np.concatenate([episode["obs"], episode["obs"][-1:]])


def dones(episode):
    return np.arange(len(episode["rewards"])) == len(episode["rewards"]) - 1


def new_folder(name):
    if Path(name).exists() and (Path(name).is_file() or any(Path(name).iterdir())):
        sys.exit(f"error: {name} exists: give a new or empty folder")
    Path(name).mkdir(parents=True, exist_ok=True)
    return Path(name)


def to_dgrl(source, name):
    folder, now = new_folder(name), time.strftime("%Y%m%dT%H%M%S")
    for index, episode in enumerate(source):
        rewards, level = episode["rewards"], episode["level_seeds"][0]
        np.savez_compressed(
            folder / f"{now}_{index}_{len(rewards)}_{level}_{rewards.sum():.2f}.npz",
            observations=with_last_frame(episode).transpose(0, 3, 1, 2),
            actions=episode["actions"][:, None],
            rewards=rewards[:, None],
            dones=dones(episode),
        )
    return f"{index + 1:,} episode(s)"


def to_lapo(source, name, chunk):
    folder, waiting, count, written = new_folder(name), [], 0, 0
    for episode in source:
        rewards = episode["rewards"]
        waiting.append(
            {
                "obs": episode["obs"],
                "ta": episode["actions"],
                "done": dones(episode),
                "rewards": rewards,
                "ep_returns": np.full_like(rewards, rewards.sum()),
                "values": episode.get("values", np.full_like(rewards, np.nan)),
            }
        )
        count += len(rewards)
        while count >= chunk:
            joined = {key: np.concatenate([each[key] for each in waiting]) for key in waiting[0]}
            np.savez_compressed(
                folder / f"{written}.npz", **{k: v[:chunk] for k, v in joined.items()}
            )
            waiting = [{key: rows[chunk:].copy() for key, rows in joined.items()}]
            count, written = count - chunk, written + 1
    if not written:
        sys.exit(f"error: the dataset has {count:,} steps, and one file needs --chunk {chunk}")
    return f"{written:,} file(s), without the last {count:,} steps, which fill none"


def to_minari(source, name):
    import minari
    from gymnasium.spaces import Box, Discrete
    from minari.data_collector import EpisodeBuffer

    def buffer(episode):
        if "terminated" not in episode:
            sys.exit("error: these episodes do not say how they ended: collect them again")
        return EpisodeBuffer(
            seed=int(episode["level_seeds"][0]),
            observations=with_last_frame(episode),
            actions=episode["actions"],
            rewards=episode["rewards"],
            terminations=episode["terminated"],
            truncations=episode["truncated"],
        )

    buffers = map(buffer, source)
    dataset = minari.create_dataset_from_buffers(
        name,
        list(islice(buffers, 1)),
        observation_space=Box(0, 255, (64, 64, 3), np.uint8),
        action_space=Discrete(15),
        jpeg_encoding=False,
    )
    while batch := list(islice(buffers, 32)):
        dataset.update_dataset_from_buffer(batch)
    return f"{dataset.total_episodes:,} episode(s)"


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("loader", choices=["dgrl", "lapo", "minari"])
    parser.add_argument("dataset", help="the folder of collect, or of evaluate --trajectories")
    parser.add_argument("output", help="a new folder, or Minari's name for the dataset")
    parser.add_argument("--chunk", type=int, default=32768, help="LAPO's test files have 4096")
    given = parser.parse_args()
    if given.chunk < 1:
        parser.error("--chunk must be at least 1")
    if next(episodes(given.dataset))["obs"].shape[1:] != (64, 64, 3):
        sys.exit(f"error: these loaders take Procgen's frames, and {given.dataset} has others")
    arguments = episodes(given.dataset), given.output
    if given.loader == "lapo":
        made = to_lapo(*arguments, given.chunk)
    else:
        made = (to_dgrl if given.loader == "dgrl" else to_minari)(*arguments)
    print(f"wrote {given.output}: {made}")


if __name__ == "__main__":
    main()
