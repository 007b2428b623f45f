"""Compares each rank's device and kernel with TensorFlow's float32 on the CPU, and times them.

That path is the one that the tests hold to the original program's outputs.
"""

import socket
import time
from dataclasses import replace
from typing import Any

import joblib
import numpy as np

from train_procgen.arrays import Array, Batch
from train_procgen.cli.screen import say, show_table
from train_procgen.core.batch import flatten, take
from train_procgen.core.runner import Runner, Sampler
from train_procgen.envs.factory import make_env
from train_procgen.errors import RunError
from train_procgen.methods.agent import Agent
from train_procgen.methods.base import MAIN_LEARNER
from train_procgen.networks.compute import CPU, Compute, choose_compute
from train_procgen.networks.spec import NetworkSpec
from train_procgen.runtime import host
from train_procgen.runtime.gpus import name_of_gpu
from train_procgen.runtime.ranks import Ranks
from train_procgen.runtime.workers import WorkerGroup
from train_procgen.settings.plan import LEARNER, plan_for_roles
from train_procgen.settings.training import ComputeConfig, TrainConfig
from train_procgen.settings.user_code import UserCode
from train_procgen.storage.build import build
from train_procgen.storage.record import package_versions
from train_procgen.training.trainer import Trainer

TOLERANCES = {  # the largest relative errors that count as agreement
    "float32": {"forward": 1e-4, "gradient": 1e-3, "step": 1e-3},
    "tf32": {"forward": 5e-3, "gradient": 0.1, "step": 1e-3},
    "bfloat16": {"forward": 0.06, "gradient": 0.25, "step": 1e-3},
}
_SAMPLES, _FRAMES = 9, 2
_GAME: dict[str, Any] = {"env_name": "starpilot", "distribution_mode": "easy", "seed": 0}


def check(hardware: ComputeConfig, world: Ranks) -> None:
    """All ranks call this together. They take devices and cores as learners would."""
    host.refuse_absent_gpu(hardware.device, hardware.precision)
    if world.is_root:
        say("\n".join(f"{name:<16}{version}" for name, version in package_versions().items()))
    config = TrainConfig(**hardware.as_dict() | _GAME)
    compute = choose_compute(config, WorkerGroup(world), NetworkSpec())
    if compute.device == CPU:
        config = replace(config, nsteps=4, nminibatches=1)  # a whole update would take minutes
    agent = _agent_on(compute, config)
    errors = _errors(agent, _agent_on(Compute(CPU, "float32", 1, None, xla=False), config))
    failed = [
        name for name, most in TOLERANCES[compute.precision].items() if not errors[name] <= most
    ]
    if world.sum(np.array([world.rank + 1.0]))[0] != world.size * (world.size + 1) / 2:
        failed.append("all-reduce")
    row = [
        *(str(world.rank), socket.gethostname(), f"{compute.threads} of {joblib.cpu_count()}"),
        ("CPU" if compute.device == CPU else name_of_gpu(compute.device)) + ", XLA" * compute.xla,
        ", ".join(filter(None, (compute.kernel, compute.instructions))),
        compute.precision,
        *(f"{error:.1g}{' WRONG' * (name in failed)}" for name, error in errors.items()),
        f"{_speed(agent, world):,.0f}",
    ]
    _report(world.gather(row), world.exchange(failed), world)


def _agent_on(compute: Compute, config: TrainConfig) -> Agent:
    return build(config, NetworkSpec(), WorkerGroup(Ranks.alone()), UserCode({}), compute=compute)


def _errors(agent: Agent, oracle: Agent) -> dict[str, float]:
    """The relative errors of `agent`. Both have the same weights, as they have the same seed."""
    config, rollout = agent.config, _rollout(oracle)
    size = min(agent.compute.microbatch_size or config.batch, config.batch // config.nminibatches)
    weights = sum(weight.size for weight in oracle.network.get_weights().values())

    def outputs(each: Agent) -> Array:
        return np.column_stack(each.forward({"obs": rollout["obs"]})[:2])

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
        before = each.network.get_weights()
        each.learners[MAIN_LEARNER].optimizer.apply(expected, config.lr)
        after = each.network.get_weights()
        return np.concatenate([(after[name] - before[name]).ravel() for name in before])

    return {
        "forward": _relative(outputs(agent), outputs(oracle)),
        "gradient": float(np.median(errors)),
        "step": _relative(change(agent), change(oracle)),
    }


def _rollout(agent: Agent) -> Batch:
    """One step of real frames, with the agent's own actions and values, and made-up advantages."""
    rng, count = np.random.default_rng(0), agent.config.num_envs
    batch = flatten(Runner(make_env(agent.config, count, 0), Sampler(agent, rng), 1).run())
    advantages = rng.normal(size=count).astype(np.float32)
    constants: dict[str, Any] = {n: getattr(agent.config, n) for n in ("cliprange", "ent_coef")}
    return batch | constants | {"advantages": advantages, "returns": batch["values"] + advantages}


def _relative(found: Array, expected: Array) -> float:
    return float(np.linalg.norm(found - expected) / np.linalg.norm(expected))


def _speed(agent: Agent, world: Ranks) -> float:
    """The steps per second of a second update, as the first compiles. All ranks train at once."""
    trainer = Trainer(agent, plan_for_roles(agent.config.as_dict(), [LEARNER]))
    trainer.run_update()
    world.exchange(None)
    start = time.perf_counter()
    trainer.run_update()
    return agent.config.batch / (time.perf_counter() - start)


def _report(rows: list[list[str]], failures: list[list[str]], world: Ranks) -> None:
    if world.is_root:
        say("")
        header = ["rank", "host", "threads", "device", "kernel", "precision"]
        show_table([*header, *TOLERANCES["float32"], "steps/s"], rows, text_columns=len(header))
        say("The errors are relative to TensorFlow's float32 on the CPU.")
        if wrong := [f"rank {r}: {', '.join(names)}" for r, names in enumerate(failures) if names]:
            raise RunError(
                f"these do not agree with the CPU, so do not train on them: {'; '.join(wrong)}"
            )
        say("All agree.")
    world.exchange(None)
