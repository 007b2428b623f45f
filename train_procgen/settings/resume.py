"""The plan of a resumed run: what it inherits, and what the new flags may change."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from train_procgen.errors import UsageError
from train_procgen.settings.plan import (
    BUDGETS,
    LEARNER,
    MOST_STEPS,
    Plan,
    assign_roles,
    global_budget,
    idle_flag_notes,
    plan_for_roles,
    split_envs,
    with_preset,
)
from train_procgen.settings.training import TrainConfig, ValidationConfig


def plan_resumed_run(
    given: Mapping[str, Any], stored: Plan, first: Plan, ranks: int, *, has_best: bool = False
) -> Plan:
    """Plan the next launch of `stored`, whose first launch followed the plan `first`.

    The command line that started a run must resume it, on any number of ranks and after an
    extension. So a flag that repeats the first launch's value changes nothing. `has_best` says
    whether an evaluation has chosen a best checkpoint, even if evaluation is now off.
    """
    interval = given.get("test_worker_interval", stored.config.test_worker_interval)
    roles = assign_roles(ranks, interval)
    learners = roles.count(LEARNER)
    global_envs = stored.config.num_envs * stored.learners
    num_envs = split_envs(global_envs, learners, "the run")

    asked = with_preset(given, learners)
    if asked.get("num_envs", num_envs) not in (num_envs, first.config.num_envs):
        raise UsageError(
            f"--num_envs {asked['num_envs']} would change the run's global batch: its "
            f"{global_envs} environments make {num_envs} for each of {learners} learner(s)"
        )
    _refuse_another_experiment(asked, stored.config, has_best)
    total = min(_budget(asked, stored, first, learners), MOST_STEPS)

    settings = stored.config.as_dict() | {"max_hours": None} | asked  # that timer is per launch
    del settings[BUDGETS[0]]
    settings.update(num_envs=num_envs, global_timesteps=total, test_worker_interval=interval)
    plan = plan_for_roles(settings, roles)
    if plan.updates > stored.updates:
        plan = plan.changed(f"the budget grows from {stored.updates} to {plan.updates} updates")
    return plan.changed(*idle_flag_notes(given, plan))


def _budget(asked: Mapping[str, Any], stored: Plan, first: Plan, learners: int) -> int:
    """The resumed run's budget over all learners, which is the stored one or a larger one."""
    kept = stored.config.global_timesteps or 0
    total = global_budget(asked, learners)
    flag = next((name for name in BUDGETS if name in asked), None)
    if not flag or not total or asked[flag] == getattr(first.config, flag):
        return kept
    updates = total // stored.global_batch
    if flag == BUDGETS[0] and learners != first.learners and updates != stored.updates:
        raise UsageError(
            f"--{flag} {asked[flag]} is ambiguous, as the run began with {first.learners} "
            f"learner(s) and now has {learners}: extend its {kept} steps with --{BUDGETS[1]}"
        )
    if updates < stored.updates:
        raise UsageError(
            f"--{flag} {asked[flag]} would cut the run from {stored.updates} to {updates} "
            "updates: a budget can only grow"
        )
    return total


def _refuse_another_experiment(
    asked: Mapping[str, Any], stored: TrainConfig, has_best: bool
) -> None:
    # A run that has not evaluated has no best score that new rules could contradict.
    unused = [] if stored.eval_interval or has_best else ValidationConfig.names()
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
