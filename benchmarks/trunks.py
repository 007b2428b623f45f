"""The CPU time of Keras trunks that are made of `ImpalaStage`, beside that of the built-in one."""

import runpy
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import train_procgen
from benchmarks.contenders import Measure
from train_procgen.arrays import Batch
from train_procgen.core.worker import make_worker
from train_procgen.networks.compute import choose_compute
from train_procgen.networks.keras_module import TrainingPass, TrunkFunction
from train_procgen.networks.spec import CUSTOM, NetworkSpec
from train_procgen.runtime.backend import tf
from train_procgen.runtime.ranks import Ranks
from train_procgen.runtime.workers import WorkerGroup
from train_procgen.settings.games import FRAME_SHAPE
from train_procgen.settings.training import TrainConfig

EXAMPLES = Path(__file__).absolute().parent.parent / "examples"


def step_times() -> dict[str, Measure]:
    """Each trunk's CPU seconds for 64 steps on one thread. The built-in trunk comes first."""
    built_in, layers = _step_time(None), tf.keras.layers
    trunks = {
        "`ImpalaStage` layers alone": partial(_stages_with, layers.Identity),
        "`layer_norm:trunk`": runpy.run_path(str(EXAMPLES / "layer_norm.py"))["trunk"],
        "Keras's `LayerNormalization` of the whole map after each stage": partial(
            _stages_with, partial(layers.LayerNormalization, axis=(1, 2, 3))
        ),
        "Keras's `LayerNormalization` of each pixel after each stage": partial(
            _stages_with, layers.LayerNormalization
        ),
    }
    return {"built-in": built_in} | {name: _step_time(trunk) for name, trunk in trunks.items()}


def _stages_with(make_layer: Callable[[], Any], depths: Sequence[int]) -> Any:
    layers = tf.keras.layers
    stages = [each for d in depths for each in (train_procgen.ImpalaStage(d), make_layer())]
    last = [layers.ReLU(), layers.Flatten(), layers.Dense(NetworkSpec.latent, "relu")]
    return tf.keras.Sequential([layers.Rescaling(1 / 255), *stages, *last])


def _step_time(trunk: TrunkFunction | None) -> Measure:
    """A step is one forward pass to act, and a gradient in each of three epochs."""
    config, group = TrainConfig(device="cpu", kernel="native", seed=0), WorkerGroup(Ranks.alone())
    spec = NetworkSpec(CUSTOM) if trunk else NetworkSpec()
    compute = replace(choose_compute(config, group, spec), threads=1)
    policy = make_worker(config, spec, group, trunk, compute=compute).policy
    frames = {"obs": np.random.default_rng(0).integers(256, size=(64, *FRAME_SHAPE), dtype="u1")}

    def flat_gradient(batch: Batch) -> tf.Tensor:
        with tf.GradientTape() as tape, TrainingPass(None):
            values = policy.network(batch).values
        parts = tape.gradient(values, list(policy.network.variables.values()))
        return tf.concat([tf.reshape(part, [-1]) for part in parts], 0)

    gradient = policy.engine.compile(flat_gradient)

    def measure() -> float:
        start = time.process_time()
        policy.forward(frames)
        for _ in range(config.noptepochs):
            gradient.sum(frames)
        return time.process_time() - start

    measure()  # this traces the graphs
    return measure
