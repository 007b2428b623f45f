"""Compares each rank's device and kernel with TensorFlow's float32 on the CPU, and times them.

That path is the one that the tests hold to the original program's outputs.
"""

import math
import socket
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import joblib
import numpy as np

from train_procgen.arrays import Array, Batch
from train_procgen.core.batch import flatten, take
from train_procgen.core.runner import Runner, Sampler
from train_procgen.core.stepper import Stepper
from train_procgen.core.worker import Worker, make_worker
from train_procgen.envs.factory import make_env
from train_procgen.methods.agent import Agent
from train_procgen.methods.parts import make_method
from train_procgen.networks.compute import CPU, Compute, choose_compute
from train_procgen.networks.spec import NetworkSpec
from train_procgen.runtime import host
from train_procgen.runtime.backend import tf
from train_procgen.runtime.gpus import name_of_gpu
from train_procgen.runtime.ranks import Ranks
from train_procgen.runtime.workers import WorkerGroup
from train_procgen.settings.network import Spaces
from train_procgen.settings.resolve import resolve
from train_procgen.settings.spec import RunSpec
from train_procgen.settings.training import ComputeConfig
from train_procgen.settings.user_code import ALGORITHMS, OPTIMIZERS
from train_procgen.training.trainer import Trainer

TOLERANCES = {  # the largest relative errors that count as agreement
    "float32": {"forward": 1e-4, "gradient": 1e-3, "step": 1e-3},
    "tf32": {"forward": 5e-3, "gradient": 0.1, "step": 1e-3},
    "bfloat16": {"forward": 0.06, "gradient": 0.25, "step": 1e-3},
}
_SAMPLES, _FRAMES = 9, 2
_ORACLE = Compute(CPU, "float32", 1, None, xla=False)
_Error = tuple[str, str, float]  # what is compared, its key in TOLERANCES, and the relative error
_GAME: dict[str, Any] = {"env_name": "starpilot", "distribution_mode": "easy", "seed": 0}


class Comparison(NamedTuple):
    error: float  # relative
    allowed: float

    @property
    def has_failed(self) -> bool:
        return not self.error <= self.allowed


@dataclass(frozen=True)
class RankReport:
    host: str
    cores: int
    device: str  # its name
    compute: Compute
    comparisons: dict[str, Comparison]  # by what is compared
    speed: float  # in steps per second


def check(hardware: ComputeConfig, world: Ranks) -> list[RankReport]:
    """Return every rank's report. All call this together, and take devices as learners would."""
    host.refuse_absent_gpu(hardware.device, hardware.precision)
    settings = hardware.as_dict() | _GAME
    compute = choose_compute(resolve([settings], 1).config, WorkerGroup(world), NetworkSpec())
    if compute.device == CPU:  # a whole update would take minutes
        settings |= {"nsteps": 4, "nminibatches": 1}
    spec = resolve([settings], 1)
    agent, allowed = _agent_on(compute, spec), TOLERANCES[compute.precision]
    with agent.worker.on_device():
        errors = [*_network_errors(agent, settings), *_optimizer_errors(compute, spec)]
    found = {name: Comparison(error, allowed[kind]) for name, kind, error in errors}
    total = world.sum(np.array([world.rank + 1.0]))[0]
    found["all-reduce"] = Comparison(abs(2 * total / world.size / (world.size + 1) - 1), 0)
    device = "CPU" if compute.device == CPU else name_of_gpu(compute.device)
    place = socket.gethostname(), joblib.cpu_count(), device
    return world.exchange(RankReport(*place, compute, found, _speed(agent, spec, world)))


def _agent_on(compute: Compute, spec: RunSpec) -> Agent:
    method = make_method(spec, Spaces())
    network = NetworkSpec(value_network=method.algorithm.value_network)
    worker = make_worker(spec.config, network, WorkerGroup(Ranks.alone()), compute=compute)
    return Agent(worker, method)


def _network_errors(baseline: Agent, settings: dict[str, Any]) -> Iterator[_Error]:
    """The errors of the baseline's outputs, and of the gradient of each algorithm's losses."""
    batch = None
    for algorithm in ALGORITHMS:
        spec = resolve([settings | {"algorithm": algorithm}], 1)
        is_baseline = algorithm == baseline.worker.config.algorithm
        agent = baseline if is_baseline else _agent_on(baseline.policy.compute, spec)
        oracle = _agent_on(_ORACLE, spec)
        agent.worker.network.set_weights(oracle.worker.network.get_weights())
        batch = batch or _batch(oracle.worker)
        if is_baseline:
            outputs = [each.policy.forward({"obs": batch["obs"]})[:2] for each in (agent, oracle)]
            yield "logits and values", "forward", _relative(*map(np.column_stack, outputs))
        for name in agent.learners:
            error = _gradient_error(agent, oracle, name, batch)
            yield f"{algorithm}: the {name} gradient", "gradient", error


def _gradient_error(agent: Agent, oracle: Agent, learner: str, batch: Batch) -> float:
    """The median over small samples, which the device gets repeated to its usual batch size.

    Rounding can flip a near-tie in a pool or a ReLU, which moves a gradient far. The median
    ignores that.
    """
    config, errors = agent.worker.config, []
    largest = agent.policy.compute.microbatch_size or config.batch
    repeats = -(-min(largest, config.batch // config.nminibatches) // _FRAMES)
    size = sum(np.prod(v.shape) for v in oracle.learners[learner].variables.values())
    for rows in np.arange(_SAMPLES * _FRAMES).reshape(_SAMPLES, -1):
        found = agent.learners[learner].gradient(take(batch, rows.repeat(repeats)))
        expected = oracle.learners[learner].gradient(take(batch, rows))
        errors.append(_relative(np.asarray(found)[:size], expected[:size]))
    return float(np.median(errors))


def _optimizer_errors(compute: Compute, spec: RunSpec) -> Iterator[_Error]:
    """The error of each optimizer's first two steps, along the same random gradients."""
    shapes = NetworkSpec().shapes()
    size = sum(map(math.prod, shapes.values()))
    gradients = np.random.default_rng(0).normal(size=(2, size)).astype(np.float32)

    def change(name: str, where: Compute) -> Array:
        with where.scope():
            variables = {n: tf.Variable(np.zeros(s, np.float32)) for n, s in shapes.items()}
        rule = spec.code.part("optimizer", name)(spec.config, 1e-5)
        stepper = Stepper(variables, {}, where, rule, spec.config.max_grad_norm)
        for gradient in gradients:
            stepper.apply(gradient, spec.config.lr)
        return np.concatenate([variable.numpy().ravel() for variable in variables.values()])

    for name in OPTIMIZERS:
        kind = "gradient" if name == "muon" else "step"  # Muon's step is made of matrix products
        yield f"{name}: two steps", kind, _relative(change(name, compute), change(name, _ORACLE))


def _batch(worker: Worker) -> Batch:
    """One step of real frames with the agent's own actions and values, and made-up targets."""
    rng, count = np.random.default_rng(0), worker.config.num_envs
    batch = flatten(Runner(make_env(worker.config, count, 0), Sampler(worker.policy, rng), 1).run())
    advantages = rng.normal(size=count).astype(np.float32)
    batch |= {name: getattr(worker.config, name) for name in ("cliprange", "ent_coef")}
    batch |= {"advantages": advantages, "returns": batch["values"] + advantages}
    batch["old_logits"] = rng.normal(size=(count, worker.network.num_actions))
    return batch | {"partner_obs": batch["obs"][::-1], "orders": np.float32(advantages > 0)}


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
