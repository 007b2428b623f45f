"""The checkpoint format: one safetensors file, with a JSON manifest and a checksum in its header.

The manifest is the tree of a Checkpoint's fields, in which {"array": name} stands for a tensor.
Every format version must keep this checksum, which is how damage is told from a newer version.
"""

import hashlib
import json
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy

from train_procgen.arrays import Array, State
from train_procgen.errors import DamagedCheckpointError, UsageError
from train_procgen.networks.spec import CUSTOM, PARTS_PREFIX, NetworkSpec, check_arrays
from train_procgen.settings.level_history import History
from train_procgen.settings.spec import RunSpec
from train_procgen.storage.files import write_whole
from train_procgen.storage.migrations import FORMAT_VERSION, migrate_checkpoint

SUFFIX = ".safetensors"


@dataclass(frozen=True)
class Checkpoint:
    network: NetworkSpec
    weights: dict[str, Array]
    optimizer: State | None = None  # the main learner's: its step, and its slots by name
    settings: dict[str, Any] = field(default_factory=dict)  # the options that are known
    update: int | None = None
    progress: State | None = None  # facts of the run, and under "ranks" what resuming needs
    trained_on: History = field(default_factory=lambda: [None])
    other_optimizers: dict[str, State] = field(default_factory=dict)  # by their learners' names
    optimizer_names: dict[str, str] = field(default_factory=dict)  # whose state each learner has
    from_baselines: bool = False  # such a file has the weights' shapes, but not the network

    def __post_init__(self) -> None:
        # Checking the arrays first means that a manifest cannot make us build a huge network.
        shapes = {name: array.shape for name, array in self.weights.items()}
        is_custom = self.network.trunk == CUSTOM
        users = {n: shape for n, shape in shapes.items() if is_custom or n.startswith(PARTS_PREFIX)}
        check_arrays(self.weights, users | self.network.shapes())
        for optimizer in (self.optimizer or {}, *self.other_optimizers.values()):
            for slot in (value for name, value in optimizer.items() if name != "step"):
                check_arrays(slot, {name: shapes[name] for name in shapes.keys() & slot.keys()})

    @property
    def best(self) -> State | None:
        """The "update" and "score" of the run's best checkpoint so far, if it has evaluated."""
        return (self.progress or {}).get("best")

    @property
    def can_resume(self) -> bool:
        return "ranks" in (self.progress or {})

    def without_ranks(self) -> "Checkpoint":
        """Leave out the state of each rank: its games, its random streams and its method's."""
        progress = {name: value for name, value in (self.progress or {}).items() if name != "ranks"}
        return replace(self, progress=progress or None)

    def weights_only(self) -> "Checkpoint":
        """Keep what playing needs, and what tells which run trained the weights."""
        return replace(
            self.without_ranks(), optimizer=None, other_optimizers={}, optimizer_names={}
        )

    def spec(self, **more: Any) -> RunSpec:
        """Describe the run that trained these weights, as far as the settings are known."""
        return RunSpec.stored(self.settings, (self.progress or {}).get("roles", ()), **more)


def write_checkpoint(path: Path, checkpoint: Checkpoint) -> None:
    arrays: dict[str, Array] = {}
    tree = vars(checkpoint) | {"network": asdict(checkpoint.network)}
    manifest = json.dumps({"format_version": FORMAT_VERSION, **_detach(tree, "", arrays)})
    header = {"train_procgen": manifest, "sha256": _checksum(manifest, arrays)}
    write_whole(path, safetensors.numpy.save(arrays, header))


def read_checkpoint(path: Path) -> Checkpoint:
    try:
        with safetensors.safe_open(path, "numpy") as file:
            header = file.metadata() or {}
            arrays = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    except (safetensors.SafetensorError, TypeError) as error:
        raise DamagedCheckpointError(f"it is damaged or cut off ({error})") from None
    if "train_procgen" not in header:
        raise DamagedCheckpointError("it is a safetensors file, but has no train-procgen manifest")
    if _checksum(header["train_procgen"], arrays) != header.get("sha256"):
        raise DamagedCheckpointError("it is damaged (its checksum does not match)")
    try:
        tree = _attach(json.loads(header["train_procgen"]), arrays)
        migrate_checkpoint(tree)
        spec: dict[str, Any] = {
            k: tuple(v) if isinstance(v, list) else v for k, v in tree.pop("network").items()
        }
        return Checkpoint(NetworkSpec(**spec), **tree)
    except (KeyError, TypeError, AttributeError, json.JSONDecodeError) as error:
        raise UsageError(f"its manifest is not one that this release writes ({error!r})") from None


def _checksum(manifest: str, arrays: dict[str, Array]) -> str:
    digest = hashlib.sha256(manifest.encode())
    for name, array in sorted(arrays.items()):
        digest.update(f"{name} {array.dtype.str} {list(array.shape)}".encode())
        digest.update(array.tobytes())
    return digest.hexdigest()


def _detach(tree: Any, name: str, arrays: dict[str, Array]) -> Any:
    if isinstance(tree, np.ndarray):
        while name[1:] in arrays:  # a user's key may have a slash in it
            name += "'"
        arrays[name[1:]] = np.require(tree, requirements="C")
        return {"array": name[1:]}
    if isinstance(tree, dict):
        return {key: _detach(value, f"{name}/{key}", arrays) for key, value in tree.items()}
    if isinstance(tree, list | tuple):
        return [_detach(value, f"{name}/{index}", arrays) for index, value in enumerate(tree)]
    return tree.item() if isinstance(tree, np.generic) else tree


def _attach(tree: Any, arrays: dict[str, Array]) -> Any:
    if isinstance(tree, dict):
        if tree.keys() == {"array"}:
            return arrays[tree["array"]]
        return {key: _attach(value, arrays) for key, value in tree.items()}
    return [_attach(value, arrays) for value in tree] if isinstance(tree, list) else tree
