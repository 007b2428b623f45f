"""Everything that is settled before TensorFlow loads: the plan, the folder and the checkpoint."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from train_procgen.config.algorithm import OPTIMIZER_SLOTS
from train_procgen.config.continuation import plan_resumed_run
from train_procgen.config.importing import make_findable
from train_procgen.config.network import MLP, Spaces
from train_procgen.config.plan import LEARNER, Plan, plan_new_run
from train_procgen.envs.making import spaces_of_game
from train_procgen.errors import UsageError
from train_procgen.jobs import choosing
from train_procgen.networks.spec import NetworkSpec
from train_procgen.runs.checkpoint import Checkpoint
from train_procgen.runs.finding import find_checkpoints, whole_checkpoints
from train_procgen.runs.folder import RunFolder
from train_procgen.runs.record import Record, read_record
from train_procgen.runs.wandb_link import require_wandb
from train_procgen.terminal.screen import say


@dataclass(frozen=True)
class Opening:
    """What the root finds out, and sends to the other ranks."""

    plan: Plan
    network: NetworkSpec
    stored: Record | None = None  # of the run that is resumed
    checkpoint: Checkpoint | None = None  # to resume from, or from --load_path
    done: int = 0  # updates


def open_run(given: Mapping[str, Any], ranks: int, folder: RunFolder | None) -> Opening:
    if not given.get("resume"):
        plan = plan_new_run(given, ranks)
        if folder:
            folder.refuse_to_overwrite()
        return open_new(plan, given)
    if folder is None:
        raise UsageError("--resume needs --log_dir, the folder of the run")
    if not folder.holds_a_run():
        return open_new(plan_new_run(given, ranks), given)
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
        return replace(open_new(afresh, given), stored=stored)
    done = checkpoint.update or 0
    if done < plan.updates:
        if not checkpoint.progress:
            raise UsageError(f"{path} holds weights only: start a new run from it with --load_path")
        choosing.require_same_spaces(path or "", checkpoint.network, _check_needs(plan))
        logged = len(folder.read_logs(done)[LEARNER])
        plan = plan.changed(f"resuming after update {done}")
        if logged < done:
            plan = plan.changed("warning: rows are missing from the log, and stay missing")
    return Opening(plan, checkpoint.network, stored, checkpoint, done)


def open_new(plan: Plan, named: Collection[str], spaces: Spaces | None = None) -> Opening:
    """`named` are the settings that the user chose. `spaces` are those of a user's environment."""
    spaces = _check_needs(plan, spaces)
    if plan.config.load_path is not None:
        try:
            opening = _from_stored_weights(plan, Path(plan.config.load_path), named, spaces)
        except UsageError as error:
            raise UsageError(f"--load_path: {error}") from None
    else:
        if "network" not in named and not spaces.shows_images:
            plan = plan.changed(network=MLP)
        opening = Opening(plan, choosing.new_network(plan.config, spaces))
    choosing.require_croppable(plan.config, opening.network)
    return opening


def _from_stored_weights(
    plan: Plan, start: Path, named: Collection[str], spaces: Spaces
) -> Opening:
    path, checkpoint = next(find_checkpoints(start, "latest", say))
    choosing.require_same_spaces(path, checkpoint.network, spaces)
    settings = choosing.inherited_settings(path, checkpoint.network, plan.config, named)
    fits = OPTIMIZER_SLOTS[plan.config.optimizer].keys() <= (checkpoint.optimizer or {}).keys()
    note = f"starting from {path}, with {'its' if fits else 'a fresh'} optimiser"
    light = replace(checkpoint, progress=None)
    return Opening(plan.changed(note, **settings), checkpoint.network, checkpoint=light)


def _check_needs(plan: Plan, spaces: Spaces | None = None) -> Spaces:
    """Refuse a run whose packages, code or game are missing. Return the game's spaces."""
    if plan.config.wandb_project:
        require_wandb()
    if spaces is not None:
        return spaces
    make_findable(plan.config.as_dict())
    return spaces_of_game(plan.config, filmed=plan.config.video_best)
