"""Plays every game in both modes with fixed actions, and saves what happened in a folder.

Given a second folder, from another build of Procgen, it goes on from that build's states half-way.
"""

import sys
from itertools import product
from pathlib import Path

import numpy as np

from train_procgen.envs.procgen import make_procgen
from train_procgen.settings.environment import EnvConfig
from train_procgen.settings.games import GAMES

STEPS = 1200
folder, *others = map(Path, sys.argv[1:])
folder.mkdir()
for game, mode in product(GAMES, ("easy", "hard")):
    env, steps = make_procgen(EnvConfig(env_name=game, distribution_mode=mode), 1, 0), []
    for t, action in enumerate(np.random.default_rng(0).integers(15, size=(STEPS, 1))):
        if t == STEPS // 2:
            [state] = env.export_state()
            for other in others:
                env.restore_state([np.load(other / f"{game}-{mode}.npz")["state"]])
        steps.append((*env.step(action), env.level_seeds(), env.obs))
    arrays = dict(
        zip(("rewards", "dones", "levels", "frames"), zip(*steps, strict=True), strict=True)
    )
    np.savez(folder / f"{game}-{mode}.npz", state=state, **arrays)
