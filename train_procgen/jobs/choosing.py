"""From settings, a game and perhaps stored weights to the network to build. Needs no TensorFlow."""

from collections.abc import Collection
from pathlib import Path
from typing import Any

from train_procgen.config.algorithm import PPOConfig
from train_procgen.config.names import code_in
from train_procgen.config.network import MLP, NetworkConfig, Spaces
from train_procgen.errors import UsageError
from train_procgen.networks.spec import CUSTOM, MLP_UNITS, NetworkSpec


def new_network(config: NetworkConfig, spaces: Spaces) -> NetworkSpec:
    return NetworkSpec(
        trunk=CUSTOM if code_in(config.network) else config.network,
        depths=config.channels,
        latent=MLP_UNITS if config.network == MLP else NetworkSpec.latent,
        lstm=config.lstm,
        frame_stack=config.frame_stack,
        normalize_obs=config.normalize_obs,
        **spaces._asdict(),
    )


def inherited_settings(
    path: Path | str, stored: NetworkSpec, config: NetworkConfig, named: Collection[str]
) -> dict[str, Any]:
    """The settings that describe `stored`. Those that the user `named` must agree with it."""
    trunk = CUSTOM if code_in(config.network) else config.network
    if stored.trunk == CUSTOM != trunk:
        raise own_network_needed(path)
    pairs = {
        ("network",): (trunk, stored.trunk),
        ("depths", "width"): (config.channels, stored.depths),
        ("lstm",): (config.lstm, stored.lstm),
        ("frame_stack",): (config.frame_stack, stored.frame_stack),
        ("normalize_obs",): (config.normalize_obs, stored.normalize_obs),
    }
    settings = {}
    for flags, (asked, found) in pairs.items():
        if asked != found:
            for flag in set(flags) & set(named):
                raise UsageError(
                    f"--{flag} {getattr(config, flag)} does not fit {path}, whose network has "
                    f"{flags[0]} {found}"
                )
            settings[flags[0]] = found
    return settings


def own_network_needed(path: Path | str) -> UsageError:
    return UsageError(
        f"{path} needs the network function that it was trained with, and never imports it by "
        "itself: name it, as --network package.module:function"
    )


def require_same_spaces(path: Path | str, stored: NetworkSpec, spaces: Spaces) -> None:
    if stored.spaces != spaces:
        raise UsageError(f"{path} is for {stored.spaces}, but the game has {spaces}")


def require_croppable(config: PPOConfig, network: NetworkSpec) -> None:
    if "drac" in config.regularizers and len(network.frame_shape) != 3:
        raise UsageError(f"--regularizer drac crops images, and the game has {network.spaces}")
