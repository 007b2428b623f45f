"""Compares each rank's device and kernel with TensorFlow's float32 on the CPU, and times them.

That path is the one that the tests hold to the original program's outputs.
"""

import socket
import time
from dataclasses import dataclass, replace
from typing import Any

import joblib
import numpy as np

from train_procgen.arrays import Array, Batch
from train_procgen.core.batch import flatten, take
from train_procgen.core.learner import MAIN_LEARNER
from train_procgen.core.runner import Runner, Sampler
from train_procgen.core.worker import Worker, make_worker
from train_procgen.envs.factory import make_env
from train_procgen.methods.agent import Agent
from train_procgen.methods.parts import make_method
from train_procgen.networks.compute import CPU, Compute, choose_compute
from train_procgen.networks.spec import NetworkSpec
from train_procgen.runtime import host
from train_procgen.runtime.gpus import name_of_gpu
from train_procgen.runtime.ranks import Ranks
from train_procgen.runtime.workers import WorkerGroup
from train_procgen.settings.network import Spaces
from train_procgen.settings.resolve import resolve
from train_procgen.settings.spec import RunSpec
from train_procgen.settings.training import ComputeConfig
from train_procgen.training.trainer import Trainer

TOLERANCES = {  # the largest relative errors that count as agreement
    "float32": {"forward": 1e-4, "gradient": 1e-3, "step": 1e-3},
    "tf32": {"forward": 5e-3, "gradient": 0.1, "step": 1e-3},
    "bfloat16": {"forward": 0.06, "gradient": 0.25, "step": 1e-3},
}
_SAMPLES, _FRAMES = 9, 2
_GAME: dict[str, Any] = {"env_name": "starpilot", "distribution_mode": "easy", "seed": 0}


@dataclass(frozen=True)
class RankReport:
    host: str
    cores: int
    device: str  # its name
    compute: Compute
    errors: dict[str, float]  # by the names in TOLERANCES
    failed: list[str]
    speed: float  # in steps per second


def check(hardware: ComputeConfig, world: Ranks) -> list[RankReport]:
    """Return every rank's report. All call this together, and take devices as learners would."""
    host.refuse_absent_gpu(hardware.device, hardware.precision)
    spec = resolve([hardware.as_dict(), _GAME], 1)
    compute = choose_compute(spec.config, WorkerGroup(world), NetworkSpec())
    if compute.device == CPU:  # a whole update would take minutes
        spec = replace(spec, config=replace(spec.config, nsteps=4, nminibatches=1))
    agent = _agent_on(compute, spec)
    errors = _errors(agent, _agent_on(Compute(CPU, "float32", 1, None, xla=False), spec))
    allowed = TOLERANCES[compute.precision]
    failed = [name for name, error in errors.items() if not error <= allowed[name]]
    if world.sum(np.array([world.rank + 1.0]))[0] != world.size * (world.size + 1) / 2:
        failed.append("all-reduce")
    device = "CPU" if compute.device == CPU else name_of_gpu(compute.device)
    place = socket.gethostname(), joblib.cpu_count(), device
    return world.exchange(RankReport(*place, compute, errors, failed, _speed(agent, spec, world)))


def _agent_on(compute: Compute, spec: RunSpec) -> Agent:
    worker = make_worker(spec.config, NetworkSpec(), WorkerGroup(Ranks.alone()), compute=compute)
    return Agent(worker, make_method(spec, Spaces()))


def _errors(agent: Agent, oracle: Agent) -> dict[str, float]:
    """The relative errors of `agent`. Both have the same weights, as they have the same seed."""
    config, rollout = agent.worker.config, _rollout(oracle.worker)
    largest = agent.worker.policy.compute.microbatch_size or config.batch
    size = min(largest, config.batch // config.nminibatches)
    weights = sum(weight.size for weight in oracle.worker.network.get_weights().values())

    def outputs(each: Agent) -> Array:
        return np.column_stack(each.worker.policy.forward({"obs": rollout["obs"]})[:2])

    def gradient(each: Agent, rows: Array) -> Array:
        return np.asarray(each.learners[MAIN_LEARNER].gradient(take(rollout, rows)))

    # Rounding can flip a near-tie in a pool or a ReLU, which moves a gradient far. The median over
    # small samples ignores that. The device gets each sample repeated to its usual batch size.
    errors = []
    for rows in np.arange(_SAMPLES * _FRAMES).reshape(_SAMPLES, -1):
        found, expected = gradient(agent, rows.repeat(-(-size // _FRAMES))), gradient(oracle, rows)
        errors.append(_relative(found[:weights], expected[:weights]))

    def change(each: Agent) -> Array:
        """Both step along the same gradient, as Adam's first step magnifies any difference."""
        before = each.worker.network.get_weights()
        each.learners[MAIN_LEARNER].optimizer.apply(expected, config.lr)
        after = each.worker.network.get_weights()
        return np.concatenate([(after[name] - before[name]).ravel() for name in before])

    return {
        "forward": _relative(outputs(agent), outputs(oracle)),
        "gradient": float(np.median(errors)),
        "step": _relative(change(agent), change(oracle)),
    }


def _rollout(worker: Worker) -> Batch:
    """One step of real frames, with the agent's own actions and values, and made-up advantages."""
    rng, count = np.random.default_rng(0), worker.config.num_envs
    batch = flatten(Runner(make_env(worker.config, count, 0), Sampler(worker.policy, rng), 1).run())
    advantages = rng.normal(size=count).astype(np.float32)
    constants: dict[str, Any] = {n: getattr(worker.config, n) for n in ("cliprange", "ent_coef")}
    return batch | constants | {"advantages": advantages, "returns": batch["values"] + advantages}


def _relative(found: Array, expected: Array) -> float:
    return float(np.linalg.norm(found - expected) / np.linalg.norm(expected))


def _speed(agent: Agent, spec: RunSpec, world: Ranks) -> float:
    """The steps per second of a second update, as the first compiles. All ranks train at once."""
    trainer = Trainer(agent, spec)
    trainer.run_update()
    world.exchange(None)
    start = time.perf_counter()
    trainer.run_update()
    return spec.config.batch / (time.perf_counter() - start)
