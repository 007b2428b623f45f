"""Builds an agent from settings. Training, evaluation and the Python interface all come here."""

import warnings
from dataclasses import replace
from typing import Any

from train_procgen.errors import UsageError
from train_procgen.methods.agent import Agent
from train_procgen.methods.assembly import make_parts
from train_procgen.methods.base import MAIN_LEARNER
from train_procgen.methods.regularizers import require_croppable
from train_procgen.networks.compute import Compute, choose_compute
from train_procgen.networks.keras_module import KerasTrunk
from train_procgen.networks.network import Network
from train_procgen.networks.spec import CUSTOM, PARTS_PREFIX, NetworkSpec
from train_procgen.runtime.seeds import random_stream
from train_procgen.runtime.workers import WorkerGroup
from train_procgen.settings.training import TrainConfig
from train_procgen.settings.user_code import UserCode
from train_procgen.storage.checkpoint import Checkpoint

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
    compute = compute or choose_compute(config, workers, spec)
    config = replace(config, precision=compute.precision)
    make_trunk = code.load_named("network")[0] if spec.trunk == CUSTOM else None
    rng = random_stream(config.seed, "weights")
    network = Network(spec, compute, rng, make_trunk, config.training_mode)
    agent = Agent(config, network, compute, workers)
    if learning:
        require_croppable(config, spec)
        if isinstance(network.trunk, KerasTrunk) and network.trunk.ignores_training_mode():
            warnings.warn(
                "the network is called with training=False, so its dropout, batch statistics and "
                "regularizers have no effect. To let them act, set the option training_mode",
                stacklevel=1,
            )
        agent.attach(*make_parts(config, code))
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


def restore(agent: Agent, checkpoint: Checkpoint, path: object, *, whole: bool = False) -> None:
    """Give the agent a checkpoint's weights, and those optimizers' states that fit.

    The network must match. The layers that parts have added need not, unless the checkpoint is to
    be restored `whole`.
    """
    network, weights = agent.network, checkpoint.weights
    optimizers = {MAIN_LEARNER: checkpoint.optimizer, **checkpoint.other_optimizers}
    try:
        if checkpoint.from_baselines and isinstance(trunk := network.trunk, KerasTrunk):
            weights = trunk.renamed(weights)
            if adam := checkpoint.optimizer:
                optimizers[MAIN_LEARNER] = adam | {k: trunk.renamed(adam[k]) for k in "mv"}
        if not whole:
            added = {n: w for n, w in network.get_weights().items() if n.startswith(PARTS_PREFIX)}
            weights = added | {
                name: weight
                for name, weight in weights.items()
                if not name.startswith(PARTS_PREFIX) or name in added
            }
        network.set_weights(weights)
        for name, learner in agent.learners.items():
            if whole and not learner.optimizer.fits(optimizers.get(name)):
                raise UsageError(f"it has no state for the learner {name} as that is now")
            learner.optimizer.restore_state(optimizers.get(name))
    except UsageError as error:
        raise UsageError(f"{path} does not fit this model: {error}") from None
    agent.trained_on = checkpoint.trained_on


def checkpoint_of(agent: Agent, settings: dict[str, Any]) -> Checkpoint:
    learners = agent.learners if agent.workers.is_learner else {}
    optimizers = {name: learner.optimizer.export_state() for name, learner in learners.items()}
    return Checkpoint(
        agent.network.spec,
        agent.network.get_weights(),
        optimizers.pop(MAIN_LEARNER, None),
        settings,
        trained_on=agent.trained_on,
        other_optimizers=optimizers,
    )
