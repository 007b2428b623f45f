"""Brings the manifest of an older checkpoint up to the present format, in memory.

Format 1 lacks some settings and some fields of the network, whose defaults are what it meant.
Format 2 stored each rank's state under other names. Neither has a history of the levels that the
weights were trained on.
"""

from typing import Any

import numpy as np

from train_procgen.arrays import State
from train_procgen.settings.level_history import extended


def migrate(tree: State, version: int) -> None:
    if version >= 3:
        return
    tree["network"]["obs_shape"] = tree["network"].pop("frame_shape")
    # What came before `load_path`, or before a `Model.save`, was never recorded.
    settings = tree["settings"]
    is_all_known = tree["update"] is not None and not settings.get("load_path")
    tree["trained_on"] = extended([] if is_all_known else [None], [settings])
    if progress := tree["progress"]:
        first_learner = progress["ranks"][progress["roles"].index("learner")]
        tables = (first_learner.get("levels") or {}).get("tables")
        progress["ranks"] = [_rank_state(rank, tables) for rank in progress["ranks"]]


def _rank_state(old: State, level_tables: list[State] | None) -> State:
    scaler, wrappers = old["scaler"], []
    parts: dict[str, Any] = {
        "agent": {
            "state": {"return_moments": scaler["moments"]},
            "env_state": {"returns": scaler["returns"]},
        }
    }
    if (levels := old.get("levels")) and level_tables:
        tables = {k: np.stack([table[k] for table in level_tables]) for k in ("scores", "started")}
        parts["levels"] = {
            "state": tables,
            "env_state": {k: levels[k] for k in ("sums", "lengths")},
        }
        wrappers.append({"rng": levels["rng"], "state": tables | {"starts": []}})
    return {
        "streams": {"agent": old["rng"]},
        "parts": parts,
        "env": old["games"],
        "wrappers": wrappers,
        "episodes": old["episodes"],
        "memory": {"stack": old.get("stack"), "masks": old["ended"], "states": old.get("lstm")},
    }
