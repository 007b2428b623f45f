"""Everything that is settled before TensorFlow loads: the plan, the folder and the checkpoint."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from train_procgen.config.continuation import plan_resumed_run
from train_procgen.config.games import ACTION_NAMES, FRAME_SHAPE
from train_procgen.config.plan import LEARNER, Plan, plan_new_run
from train_procgen.errors import UsageError
from train_procgen.networks.spec import IMPALA
from train_procgen.runs.checkpoint import Checkpoint
from train_procgen.runs.finding import find_checkpoints, whole_checkpoints
from train_procgen.runs.folder import RunFolder
from train_procgen.runs.record import Record, read_record
from train_procgen.terminal.screen import say


@dataclass(frozen=True)
class Opening:
    """What the root finds out, and sends to the other ranks."""

    plan: Plan
    stored: Record | None = None  # of the run that is resumed
    checkpoint: Checkpoint | None = None  # to resume from, or from --load_path
    done: int = 0  # updates


def open_run(given: Mapping[str, Any], ranks: int, folder: RunFolder | None) -> Opening:
    if not given.get("resume"):
        plan = plan_new_run(given, ranks)
        if folder:
            folder.refuse_to_overwrite()
        return open_new(plan)
    if folder is None:
        raise UsageError("--resume needs --log_dir, the folder of the run")
    if not folder.holds_a_run():
        return open_new(plan_new_run(given, ranks))
    stored = read_record(folder.record_path)
    if stored.made_by != "train":
        raise UsageError(
            f"--resume is not allowed for {folder.path}, which {stored.made_by}() wrote: its "
            "environment is not stored. Start from its weights with load_path"
        )
    plan = plan_resumed_run(given, stored.plan(), stored.first_plan(), ranks)
    folder.lock()
    path, checkpoint = next(whole_checkpoints(folder.checkpoints, say), (None, None))
    if checkpoint is None:
        afresh = plan.changed("the run has no whole checkpoint, so it starts afresh")
        return replace(open_new(afresh), stored=stored)
    done = checkpoint.update or 0
    if done < plan.updates:
        if not checkpoint.progress:
            raise UsageError(f"{path} holds weights only: start a new run from it with --load_path")
        logged = len(folder.read_logs(done)[LEARNER])
        plan = plan.changed(f"resuming after update {done}")
        if logged < done:
            plan = plan.changed("warning: rows are missing from the log, and stay missing")
    return Opening(plan, stored, checkpoint, done)


def open_new(plan: Plan) -> Opening:
    if plan.config.load_path is None:
        return Opening(plan)
    try:
        path, checkpoint = next(find_checkpoints(Path(plan.config.load_path), "latest", say))
        require_procgen_network(path, checkpoint)
    except UsageError as error:
        raise UsageError(f"--load_path: {error}") from None
    note = f"starting from {path}, with {'its' if checkpoint.optimizer else 'a fresh'} optimiser"
    return Opening(plan.changed(note), checkpoint=replace(checkpoint, progress=None))


def require_procgen_network(path: Path, checkpoint: Checkpoint) -> None:
    network = checkpoint.network
    if network.trunk != IMPALA:
        raise UsageError(
            f"{path} needs the network function that it was trained with: open it in Python "
            "with load_model(path, network=...)"
        )
    if (network.frame_shape, network.actions) != (FRAME_SHAPE, len(ACTION_NAMES)):
        raise UsageError(
            f"{path} is for frames of {network.frame_shape} and {network.actions} actions, "
            f"but Procgen has {FRAME_SHAPE} and {len(ACTION_NAMES)}"
        )
