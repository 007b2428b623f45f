"""Prints what each rank would compute on, with the settings in the first argument."""

import json
import os
import sys

import joblib

from train_procgen.errors import UsageError
from train_procgen.networks import compute
from train_procgen.networks.compute import choose_compute
from train_procgen.networks.spec import NetworkSpec
from train_procgen.runtime.backend import tf
from train_procgen.runtime.ranks import Ranks
from train_procgen.runtime.workers import WorkerGroup
from train_procgen.settings.training import TrainConfig

joblib.cpu_count = lambda: 12
compute.try_convolution = lambda _device: None  # the stand-in driver cannot compute
world, settings = Ranks(), json.loads(sys.argv[1])
network = NetworkSpec(value_network=settings.pop("value_network", "shared"))
config = TrainConfig(**settings)
try:
    found = vars(choose_compute(config, WorkerGroup(world, float(world.rank < 2)), network))
except UsageError as error:
    found = {"error": str(error)}
visible = [gpu.name[-1] for gpu in tf.config.get_visible_devices("GPU")]
everyone = world.gather(found | {"visible": visible, "flags": os.environ.get("XLA_FLAGS")})
if world.is_root:
    print(json.dumps(everyone))
