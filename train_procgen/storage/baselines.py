"""Converts the checkpoints that baselines' ppo2 writes for the IMPALA network."""

import math
from typing import Any

import numpy as np

from train_procgen.arrays import Array, State
from train_procgen.errors import UsageError
from train_procgen.networks.spec import CONVOLUTIONS_PER_STAGE, NetworkSpec
from train_procgen.storage.checkpoint import Checkpoint
from train_procgen.storage.joblib_arrays import read_joblib


def read_baselines_checkpoint(content: bytes) -> Checkpoint:
    stored = read_joblib(content)
    if not isinstance(stored, dict):
        raise UsageError(
            f"it holds a {type(stored).__name__}, where baselines stores variables by name"
        )
    network = _network_from_shapes(stored)
    names = [*network.impala_shapes(), *network.head_shapes()]
    known = {f"{_their_name(name)}:0" for name in names}
    for key in map(str, stored):
        if key.startswith("ppo2_model/") and "/Adam" not in key and key not in known:
            raise UsageError(f"it holds {key}, which the IMPALA network has no place for")
    weights = {name: _array(stored, _their_name(name)) for name in names}
    adam = _adam(stored, names)
    used = {"policy": "adam"} if adam else {}
    return Checkpoint(network, weights, adam, optimizer_names=used, from_baselines=True)


def _their_name(name: str) -> str:
    return f"ppo2_model/pi/{name}" if name.startswith("layer_") else f"ppo2_model/{name}"


def _array(stored: dict[Any, Any], name: str) -> Array:
    value = stored.get(f"{name}:0")
    if not isinstance(value, np.ndarray | np.floating | float):
        raise UsageError(f"it has no array {name}:0, so it is not baselines' ppo2 with IMPALA")
    return np.array(value, np.float32)


def _network_from_shapes(stored: dict[Any, Any]) -> NetworkSpec:
    depths: list[int] = []
    while True:
        layer = len(depths) * CONVOLUTIONS_PER_STAGE
        kernel = _array(stored, _their_name(f"layer_{layer}/kernel"))
        if kernel.ndim != 4:
            break
        depths.append(kernel.shape[-1])
    head = _array(stored, _their_name("pi/w"))
    if head.ndim != 2:
        raise UsageError(f"its policy head has shape {head.shape}, not [latent, actions]")
    return NetworkSpec(depths=tuple(depths), latent=head.shape[0], actions=head.shape[1])


def _adam(stored: dict[Any, Any], names: list[str]) -> State | None:
    if "beta2_power:0" not in stored or f"{_their_name(names[0])}/Adam:0" not in stored:
        return None
    power = _array(stored, "beta2_power")  # 0.999 ** (steps + 1), until it underflows
    if power.size != 1 or not 0 <= power.item() < 1:
        raise UsageError(f"its beta2_power is {power}, which Adam never reaches")
    steps = math.log(max(power.item(), 1e-45)) / math.log(np.float32(0.999)) - 1
    return {
        "step": max(0, round(steps)),
        "m": {name: _array(stored, f"{_their_name(name)}/Adam") for name in names},
        "v": {name: _array(stored, f"{_their_name(name)}/Adam_1") for name in names},
    }
