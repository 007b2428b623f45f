"""Moves weights and optimizer states between a network and a checkpoint."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from train_procgen.core.learner import MAIN_LEARNER, Learner
from train_procgen.errors import UsageError
from train_procgen.networks.keras_module import KerasTrunk
from train_procgen.networks.network import Network
from train_procgen.networks.spec import CUSTOM, PARTS_PREFIX
from train_procgen.settings.level_history import History
from train_procgen.settings.user_code import UserCode
from train_procgen.storage.checkpoint import Checkpoint

ASSUMED_NETWORK = (
    "baselines' checkpoints do not record their network, so IMPALA with ReLU is assumed. If your "
    "fork changed the network, pass its function as the option network"
)


def with_trunk(path: object, checkpoint: Checkpoint, code: UserCode) -> Checkpoint:
    """Decide which trunk a checkpoint's weights go into.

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


def is_network_assumed(checkpoint: Checkpoint) -> bool:
    return checkpoint.from_baselines and checkpoint.network.trunk != CUSTOM


def restore(
    network: Network,
    learners: Mapping[str, Learner],
    checkpoint: Checkpoint,
    path: object,
    *,
    whole: bool = False,
) -> None:
    """Give the network a checkpoint's weights, and each learner the state of its own optimizer.

    The network must match. The learners, and the layers that algorithms and add-ons have added,
    need not, unless the checkpoint is the run's own and is to be restored `whole`.
    """
    weights = checkpoint.weights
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
        for name, learner in learners.items():
            if whole and not learner.optimizer.fits(optimizers.get(name)):
                raise UsageError(f"it has no optimizer state that fits the learner {name}")
            is_same = whole or checkpoint.optimizer_names.get(name) == learner.optimizer.name
            learner.optimizer.restore_state(optimizers.get(name) if is_same else None)
    except UsageError as error:
        raise UsageError(f"{path} does not fit this model: {error}") from None


def checkpoint_of(
    network: Network, learners: Mapping[str, Learner], settings: dict[str, Any], trained_on: History
) -> Checkpoint:
    optimizers = {name: learner.optimizer.export_state() for name, learner in learners.items()}
    return Checkpoint(
        network.spec,
        network.get_weights(),
        optimizers.pop(MAIN_LEARNER, None),
        settings,
        trained_on=trained_on,
        other_optimizers=optimizers,
        optimizer_names={name: learner.optimizer.name for name, learner in learners.items()},
    )
