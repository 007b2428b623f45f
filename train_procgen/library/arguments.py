"""Reads the arguments that Python gives more forms than the command line does."""

from collections.abc import Sequence
from typing import Any

from train_procgen.config.algorithm import PPOConfig
from train_procgen.config.importing import import_functions, import_network
from train_procgen.config.names import Function, name_of
from train_procgen.config.network import CONVOLUTIONAL, IMPALA, NetworkConfig, Spaces
from train_procgen.envs.adapters import describe
from train_procgen.networks.custom import NetworkFunction

Network = str | NetworkFunction
Regularizers = str | Function | Sequence[str | Function] | None


def read_network(network: Network) -> tuple[str, NetworkFunction | None]:
    """Its name and, if it is the user's own, its function."""
    if callable(network):
        return name_of(network), network
    name = NetworkConfig(network=IMPALA if network == "impala_cnn" else network).network
    return name, import_network(name)


def read_regularizers(given: Regularizers) -> tuple[tuple[str, ...] | None, dict[str, Function]]:
    """Their names, and the functions of those that are the user's own."""
    terms = [given] if isinstance(given, str) or callable(given) else list(given or [])
    own = {name_of(term): term for term in terms if callable(term)}
    spelt = [name_of(term) if callable(term) else term for term in terms]
    names = PPOConfig(regularizer=tuple(spelt) or None).regularizer
    return names, own | import_functions("regularizer", [n for n in names or () if n not in own])


def spaces_for(network: str, ob_space: Any, ac_space: Any) -> Spaces:
    """IMPALA takes whole numbers from 0 to 255, whatever type the space declares."""
    spaces = describe(ob_space, ac_space)
    is_declared_wider = network in CONVOLUTIONAL and len(spaces.frame_shape) == 3
    return spaces._replace(dtype="uint8") if is_declared_wider else spaces
