"""Writes a policy as a TensorFlow SavedModel."""

from __future__ import annotations

import os
from pathlib import Path

from train_procgen.errors import UsageError
from train_procgen.networks.compute import CPU, Compute
from train_procgen.networks.network import Network
from train_procgen.networks.spec import PARTS_PREFIX
from train_procgen.runtime.backend import tf
from train_procgen.runtime.seeds import random_stream
from train_procgen.settings.user_code import UserCode

_FILE_FORMATS = (".onnx", ".tflite", ".keras", ".h5", ".pb", ".pt", ".pth", ".safetensors", ".zip")
_PORTABLE = Compute(CPU, "float32", threads=1, microbatch_size=None, xla=False)


def export_saved_model(trained: Network, code: UserCode, path: Path) -> None:
    """The model is called on observations, and LSTM states if it has any, and returns a dict.

    It is a float32 copy of the network in TensorFlow's standard operations, for any device.
    """
    if path.suffix.lower() in _FILE_FORMATS:
        raise UsageError(
            f"export writes a SavedModel, which is a folder, and not a {path.suffix} file: give a "
            "folder's name, and convert that folder afterwards"
        )
    is_free = not os.path.exists(path) or (os.path.isdir(path) and not any(path.iterdir()))
    if not (is_free or os.path.exists(path / "saved_model.pb")):
        raise UsageError(f"path {path} holds something other than a SavedModel: choose another")
    spec = trained.spec
    network = Network(spec, _PORTABLE, random_stream(0), code.trunk)
    weights = trained.get_weights()
    network.set_weights({n: w for n, w in weights.items() if not n.startswith(PARTS_PREFIX)})

    def act(obs: tf.Tensor, *states: tf.Tensor) -> dict[str, tf.Tensor]:
        batch = {"obs": network.normalizer.on_tensor(obs)} | dict(
            zip(["states"], states, strict=False)
        )
        outputs = network(batch)
        results = {"logits": outputs.logits, "values": outputs.values, "features": outputs.latent}
        if spec.greedy:  # its logits are not to be sampled from
            means = outputs.logits[:, : spec.actions]
            results["actions"] = means if spec.continuous else tf.argmax(means, axis=1)
        return results | ({"states": outputs.states} if states else {})

    signature = [tf.TensorSpec([None, *spec.input_shape], spec.dtype, name="obs")]
    if spec.lstm:
        signature.append(tf.TensorSpec([None, 2 * spec.lstm], tf.float32, name="states"))
    module = tf.Module()
    module.weights = list(network.variables.values())
    module.__call__ = tf.function(act, input_signature=signature, autograph=False)
    tf.saved_model.save(module, str(path), signatures=module.__call__)
