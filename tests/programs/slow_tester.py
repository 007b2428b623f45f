"""Trains as if the learner were on a GPU, beside a test worker that needs a second per step."""

import time

import pytest

from train_procgen import train
from train_procgen.envs.procgen import Gym3Env
from train_procgen.runtime.ranks import Ranks
from train_procgen.training import trainer

with pytest.MonkeyPatch.context() as patch:  # other tests use these ranks next
    patch.setattr(trainer, "is_on_a_gpu", lambda _: True)
    if Ranks().rank == 1:
        step = Gym3Env.step
        patch.setattr(Gym3Env, "step", lambda *arguments: time.sleep(1) or step(*arguments))
    train.main()
