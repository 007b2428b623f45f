"""Brings older checkpoints and the JSON files of run folders up to the present format, in memory.

No other module knows of the older formats.

1  lacks some settings and some fields of the network, whose defaults are what it meant
2  stored each rank's state under other names. Like 1, it has no history of the training levels
3  described a launch in English notes, and called a Keras trunk with training=False by default.
   Its evaluations had no names, and its validation played the test episodes
4  had no shrunk runs: a checkpoint that had any "progress" could be resumed. It needs no migration
5  did not name its optimizers, and PPG and DAAC trained with torch_adam whatever it recorded. It
   described the weights of load_path in English. Its evaluations of several games weighed each
   game by its episodes. Its fingerprints have 12 digits, and stay as they are
"""

from typing import Any

import numpy as np

from train_procgen.arrays import State
from train_procgen.errors import UsageError
from train_procgen.settings.level_history import extended

FORMAT_VERSION = 6  # of checkpoints and run folders alike

_LEARNERS_BY_OPTION = {
    "ppg_aux_lr": "aux",
    "daac_value_epochs": "value",
    "idaac_order_coef": "order",
}
# What PPG and DAAC had in format 3, where that differed from the flags' defaults.
_DEFAULTS_IN_3 = {
    "ppg": {
        **{"noptepochs": 1, "vf_coef": 1.0, "clip_vf": False, "max_grad_norm": None},
        **{"ppg_architecture": "dual", "ppg_policy_iterations": 32, "ppg_aux_epochs": 6},
        **{"ppg_aux_envs": 4, "ppg_aux_lr": 5e-4, "ppg_beta_clone": 1.0},
    },
    "daac": {
        "noptepochs": 1,
        **{"daac_value_epochs": 9, "daac_value_interval": 1, "daac_advantage_coef": 0.25},
    },
}


def migrate_checkpoint(tree: State) -> None:
    """Migrate a checkpoint's manifest in place, and take its format version out."""
    version = _take_version(tree)
    if version < 3:
        _checkpoint_to_3(tree)
    if version < 4:
        _settings_to_4(tree["settings"], is_custom=tree["network"]["trunk"] == "custom")
        # Validation played the very episodes that evaluate plays with the run's seed.
        if best := (tree["progress"] or {}).get("best"):
            best["shares_episodes_with_seed"] = tree["settings"].get("seed") or 0
    if version < 6:
        tree["optimizer_names"] = _optimizer_names(tree)
        _settings_to_6(tree["settings"])


def migrate_record(content: State) -> None:
    """Migrate the content of config.json in place, and take its format version out."""
    version, settings = _take_version(content), content["settings"]
    if version < 4:
        _settings_to_4(settings, is_custom=":" in settings.get("network", ""))
        content["defaults"] = _DEFAULTS_IN_3.get(settings.get("algorithm"), {})
        content |= {"finished": None, "code_changes": []}
        for launch in content["launches"]:
            _launch_to_4(launch, settings)
    if version < 6:
        _settings_to_6(settings)
        if _learners_of_torch_adam(settings.get("part_options") or {}):
            content["defaults"] = content["defaults"] | {"optimizer": "torch_adam"}
        for launch in content["launches"]:
            _launch_to_6(launch, settings, version)


def migrate_evaluations(content: State) -> None:
    """Migrate the content of evaluations.json in place. Before format 4, it had no version."""
    content.setdefault("format_version", 3)
    if (version := _take_version(content)) < 4:
        content["replaced"] = []
        for entry in content["results"]:
            entry["name"] = "default"
    for entry in content["results"] if version < 6 else ():
        if games := entry.get("by_game"):
            entry["mean_return"] = float(np.mean([each["mean_return"] for each in games.values()]))
        # The overlap was also wrong in another mode than the run's.
        if games or "distribution_mode" in (entry.get("game_options") or {}):
            entry |= {"overlap": None, "new_layouts": None}


def _take_version(content: State) -> int:
    version: int = content.pop("format_version")
    if version not in range(1, FORMAT_VERSION + 1):
        raise UsageError(
            f"it has format version {version}, and this release reads up to {FORMAT_VERSION}: "
            "upgrade train-procgen"
        )
    return version


def _optimizer_names(tree: State) -> dict[str, str]:
    """The optimizers of PPO2, PPG, DAAC and their subclasses. Other algorithms' are not known."""
    settings, others = tree["settings"], tree.get("other_optimizers") or {}
    recorded = settings.get("optimizer", "adam")
    if others and (own := _learners_of_torch_adam(settings.get("part_options") or {})):
        return {name: "torch_adam" if name in own else recorded for name in ("policy", *others)}
    is_ppo2 = settings.get("algorithm", "ppo2") == "ppo2"
    return {"policy": recorded} if is_ppo2 and tree["optimizer"] else {}


def _learners_of_torch_adam(options: State) -> list[str]:
    """An algorithm's options tell whether it is PPG, DAAC or IDAAC, or a subclass of one."""
    others = [learner for option, learner in _LEARNERS_BY_OPTION.items() if option in options]
    return others and ["policy", *others]


def _settings_to_6(settings: State) -> None:
    if _learners_of_torch_adam(settings.get("part_options") or {}):
        settings["optimizer"] = "torch_adam"
    if parent := (settings.get("origin") or {}).get("started_from"):
        settings["origin"]["started_from"] = _weights_to_6(parent)


def _weights_to_6(flat: State) -> State:
    def take(prefix: str) -> State:
        return {n.removeprefix(prefix): flat.pop(n) for n in list(flat) if n.startswith(prefix)}

    game, _, update = flat.pop("weights").rpartition(" at update ")
    earlier, start = take("first run's "), flat.pop("started_from", None)
    start = _weights_to_6(earlier | {"weights": start}) if earlier else start
    flat |= {"optimizer": "torch_adam"} if _learners_of_torch_adam(flat) else {}
    return {
        "game": None if game == "the same game" else game,
        "update": None if update == "None" else int(update),
        "setup": {"code": take("code of "), "settings": flat, "start": start},
    }


def _launch_to_6(launch: State, settings: State, version: int) -> None:
    """Only runs on limited levels, with test workers or validation, checked their first weights."""
    has_tests = settings.get("eval_interval") or "test" in launch["roles"]
    if settings.get("load_path") and not (version > 2 and has_tests and settings.get("num_levels")):
        launch["test_levels_not_unseen"] = "its first weights' levels are not recorded"


def _settings_to_4(settings: State, *, is_custom: bool) -> None:
    if is_custom:
        settings.setdefault("training_mode", False)
    else:
        settings.pop("training_mode", None)
    # The description of a first run, and of any run before it, has a prefix for each generation.
    parent, prefix = (settings.get("origin") or {}).get("started_from") or {}, ""
    while f"{prefix}learners" in parent:
        envs = parent.pop(f"{prefix}num_envs") * parent.pop(f"{prefix}learners")
        parent[f"{prefix}num_envs over all learners"] = envs
        parent[f"{prefix}training_mode"] |= ":" not in parent[f"{prefix}network"]
        parent |= {f"{prefix}weight_decay": 0.0, f"{prefix}scale_rewards": True}
        prefix += "first run's "


def _launch_to_4(launch: State, settings: State) -> None:
    def has_note(words: str) -> bool:
        return any(words in note for note in launch.get("notes", ()))

    used_winograd = launch.pop("winograd", False)
    launch.setdefault("kernel", "tensorflow with winograd" if used_winograd else "tensorflow")
    launch["threaded_operations"] = has_note("was started with several threads per operation")
    launch["inexact"] = [{"cause": "see notes"}] if has_note("this resume is not exact") else []
    for name in ("lr", "cliprange", "ent_coef"):
        if has_note(f"{name} follows a"):
            settings["origin"] = {name: "a function", **(settings.get("origin") or {})}


def _checkpoint_to_3(tree: State) -> None:
    tree["network"]["obs_shape"] = tree["network"].pop("frame_shape")
    # What came before `load_path`, or before a `Model.save`, was never recorded.
    settings = tree["settings"]
    is_all_known = tree["update"] is not None and not settings.get("load_path")
    tree["trained_on"] = extended([] if is_all_known else [None], [settings])
    if progress := tree["progress"]:
        first_learner = progress["ranks"][progress["roles"].index("learner")]
        tables = (first_learner.get("levels") or {}).get("tables")
        progress["ranks"] = [_rank_state(rank, tables) for rank in progress["ranks"]]
        # Regularizers drew from the stream of the actions, and now have a stream of their own.
        progress["inexact"] = ["random streams"] if settings.get("regularizer") else []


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
