"""The plan of a resumed run: what it inherits, and what the new flags may change."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from train_procgen.config.plan import (
    BUDGETS,
    LEARNER,
    Plan,
    assign_roles,
    global_budget,
    idle_flag_notes,
    plan_for_roles,
    split_envs,
    with_preset,
)
from train_procgen.config.training import TrainConfig, ValidationConfig
from train_procgen.errors import UsageError


def plan_resumed_run(
    given: Mapping[str, Any], stored: Plan, first_learners: int, ranks: int
) -> Plan:
    """Plan the next launch of `stored`, whose first launch had `first_learners` learners.

    The command line that started a run must resume it on any number of ranks. So the per-rank
    flags speak of the first launch's ranks, unless `--num_envs` is the new ranks' share.
    """
    interval = given.get("test_worker_interval", stored.config.test_worker_interval)
    roles = assign_roles(ranks, interval)
    learners = roles.count(LEARNER)
    global_envs = stored.config.num_envs * stored.learners
    num_envs = split_envs(global_envs, learners, "the run")

    asked = with_preset(given, learners)
    if asked.get("num_envs", num_envs) not in (num_envs, global_envs // first_learners):
        raise UsageError(
            f"--num_envs {asked['num_envs']} would change the run's global batch: its "
            f"{global_envs} environments make {num_envs} for each of {learners} learner(s)"
        )
    _refuse_another_experiment(asked, stored.config)
    sharers = learners if given.get("num_envs") == num_envs else first_learners
    total = global_budget(asked, sharers) or stored.config.global_timesteps

    settings = stored.config.as_dict() | asked
    del settings[BUDGETS[0]]
    settings.update(num_envs=num_envs, global_timesteps=total, test_worker_interval=interval)
    plan = plan_for_roles(settings, roles)
    return plan.changed(*idle_flag_notes(given, plan))


def _refuse_another_experiment(asked: Mapping[str, Any], stored: TrainConfig) -> None:
    # A run that has not evaluated has no best score that new rules could contradict.
    unused = [] if stored.eval_interval else ValidationConfig.names()
    changes = [
        f"--{name} {asked[name]} (the run has {getattr(stored, name)})"
        for field in dataclasses.fields(stored)
        if (name := field.name) in asked
        and not (field.metadata["may_change"] or name in unused)
        and asked[name] != getattr(stored, name)
    ]
    if changes:
        raise UsageError(
            f"--resume cannot alter the experiment: {', '.join(changes)}. To branch off, start a "
            "new run with --load_path"
        )
