"""Starts or resumes a run of the train command. Bad input is refused before TensorFlow loads."""

import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from train_procgen.config.plan import LEARNER
from train_procgen.jobs.fitting import refuse_what_cannot_fit
from train_procgen.jobs.opening import Opening
from train_procgen.parallel.ranks import Ranks
from train_procgen.parallel.stopping import StopRequest
from train_procgen.parallel.team import Team
from train_procgen.runs.folder import RunFolder
from train_procgen.terminal.screen import say

if TYPE_CHECKING:
    from train_procgen.jobs.loop import TrainingLoop


def launch(
    given: Mapping[str, Any],
    world: Ranks,
    open_on_root: Callable[[RunFolder | None], Opening],
    stop: StopRequest | None = None,
) -> "TrainingLoop | None":
    """Collective. Returns the finished loop, or None if the run was already complete."""
    folder = RunFolder(Path(given["log_dir"])) if given.get("log_dir") and world.is_root else None

    def claim() -> None:
        nonlocal folder
        config = opening.plan.config
        folder = folder or RunFolder.unused(re.sub(r"[/:]", "-", "-".join(config.games[:3])))
        folder.lock()
        if not opening.stored:
            folder.refuse_to_overwrite()  # another job may have come and gone since the look

    try:
        opening = world.from_root(lambda: open_on_root(folder))
        if opening.done >= opening.plan.updates:
            if folder:
                say(f"{folder.path} is complete: {opening.done} updates are done")
            return None
        team = Team(world, float(opening.plan.roles[world.rank] == LEARNER))
        refuse_what_cannot_fit(opening.plan.config, team, opening.network)
        world.from_root(claim)

        from train_procgen.jobs.building import build_loop

        loop = build_loop(opening, team, folder, keep_precision="precision" not in given)
        loop.stop = stop
        loop.run()
        return loop
    finally:
        if folder:
            folder.release()
