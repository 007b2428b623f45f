"""Builds an agent from settings. Training, evaluation and the Python interface all come here."""

from dataclasses import replace
from typing import Any

from train_procgen.addons.level_replay import LevelReplay
from train_procgen.addons.regularizers import Regularizers, require_croppable
from train_procgen.algorithms.ppo2 import PPO2
from train_procgen.config.training import TrainConfig
from train_procgen.config.user_code import UserCode
from train_procgen.core.agent import Agent
from train_procgen.core.parts import Addon
from train_procgen.errors import UsageError
from train_procgen.networks.keras_module import KerasTrunk
from train_procgen.networks.network import Network
from train_procgen.networks.spec import CUSTOM, NetworkSpec
from train_procgen.parallel.compute import Compute, choose_compute
from train_procgen.parallel.workers import WorkerGroup
from train_procgen.runs.checkpoint import Checkpoint
from train_procgen.seeds import random_stream

ASSUMED_NETWORK = (
    "warning: baselines' checkpoints do not record their network, so IMPALA with ReLU is assumed. "
    "If the fork changed it, pass its function with --network"
)


def build(
    config: TrainConfig,
    spec: NetworkSpec,
    workers: WorkerGroup,
    code: UserCode,
    *,
    learning: bool = True,
    compute: Compute | None = None,
) -> Agent:
    """Build an agent with new weights. All ranks call this together, and get the same weights.

    Without `learning`, it can only act. `compute` is chosen from `config` unless it is given.
    """
    compute = compute or choose_compute(config, workers, images=spec.spaces.has_images)
    config = replace(config, precision=compute.precision)
    make_trunk = code.load_named("network")[0] if spec.trunk == CUSTOM else None
    network = Network(spec, compute, random_stream(config.seed, "weights"), make_trunk)
    agent = Agent(config, network, compute, workers)
    if learning:
        require_croppable(config, spec)
        addons: list[Addon] = [LevelReplay(config)] if config.curriculum == "plr" else []
        if config.regularizer:
            addons.append(Regularizers(config, code))
        agent.attach(PPO2(config), addons)
    agent.share_weights()
    return agent


def with_trunk(path: object, checkpoint: Checkpoint, code: UserCode) -> Checkpoint:
    """Settle which trunk a checkpoint's weights go into.

    A custom trunk's function must be given again. baselines' files do not describe their network,
    so their weights go into the user's trunk if there is one.
    """
    if checkpoint.from_baselines and code.names("network"):
        return replace(checkpoint, network=replace(checkpoint.network, trunk=CUSTOM))
    if checkpoint.network.trunk == CUSTOM and not code.names("network"):
        raise UsageError(
            f"{path} holds a custom network, and loading a checkpoint never imports code: pass "
            "its function again, with --network"
        )
    return checkpoint


def restore(agent: Agent, checkpoint: Checkpoint, path: object) -> None:
    """Give the agent a checkpoint's weights, and its optimizer's state if that is stored."""
    weights, optimizer, trunk = checkpoint.weights, checkpoint.optimizer, agent.network.trunk
    try:
        if checkpoint.from_baselines and isinstance(trunk, KerasTrunk):
            weights = trunk.renamed(weights)
            optimizer = optimizer and optimizer | {k: trunk.renamed(optimizer[k]) for k in "mv"}
        agent.network.set_weights(weights)
        for learner in agent.learners.values():
            learner.optimizer.restore_state(optimizer)
    except UsageError as error:
        raise UsageError(f"{path} does not fit this model: {error}") from None
    agent.trained_on = checkpoint.trained_on


def checkpoint_of(agent: Agent, settings: dict[str, Any]) -> Checkpoint:
    learner = agent.learners.get("policy") if agent.workers.is_learner else None
    optimizer = learner.optimizer.export_state() if learner else None
    spec, weights = agent.network.spec, agent.network.get_weights()
    return Checkpoint(spec, weights, optimizer, settings, trained_on=agent.trained_on)
