"""Plans a new run. A preset overrides the defaults, and flags override the preset."""

import dataclasses
import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from train_procgen.errors import UsageError
from train_procgen.settings.presets import A2C, PRESETS, experiment_in
from train_procgen.settings.training import TrainConfig

LEARNER, TEST_WORKER = "learner", "test"
MOST_STEPS = 10**15  # a log's readers hold steps as floats, which are exact up to 9e15
BUDGETS = ("timesteps_per_proc", "global_timesteps")


@dataclass(frozen=True)
class Plan:
    """A run's settings, with its seed and both budgets filled in, and each rank's role."""

    config: TrainConfig
    roles: tuple[str, ...]
    notes: tuple[str, ...] = ()

    @property
    def learners(self) -> int:
        return self.roles.count(LEARNER)

    @property
    def global_batch(self) -> int:
        return self.config.batch * self.learners

    @property
    def updates(self) -> int:
        return self.config.timesteps_per_proc // self.config.batch

    def changed(self, *notes: str, **settings: Any) -> "Plan":
        return Plan(dataclasses.replace(self.config, **settings), self.roles, self.notes + notes)


def assign_roles(ranks: int, interval: int) -> tuple[str, ...]:
    if interval == 1:
        raise UsageError(
            "--test_worker_interval 1 makes every rank a test worker and leaves no learner: "
            "use 0 for none, or 2 or more"
        )
    return tuple(
        TEST_WORKER if interval and rank % interval == interval - 1 else LEARNER
        for rank in range(ranks)
    )


def plan_new_run(given: Mapping[str, Any], ranks: int) -> Plan:
    """Plan a run on `ranks` ranks from the options that the user gave, and only those."""
    name = experiment_in(given.get("preset"))
    preset = PRESETS.get(name or "")
    interval = given.get("test_worker_interval", preset.test_worker_interval if preset else 0)
    roles = assign_roles(ranks, interval)
    settings = with_preset(given, roles.count(LEARNER))
    plan = plan_for_roles(settings, roles)
    notes = idle_flag_notes(given, plan)
    if preset and not plan.config.is_procgen:
        raise UsageError(f"--preset {name} is for Procgen's games, not for {plan.config.env_name}")
    if plan.config.curriculum == "plr":
        notes.append(
            "level replay biases eprewmean toward the levels that it picks: for the return on "
            "training levels, read eval_train_eprewmean (--eval_interval)"
        )
    if not preset:
        notes += _small_batch_notes(plan)
    else:
        notes.append(
            f"preset {name} is split into {plan.learners} x {plan.config.num_envs} "
            f"environments and {plan.learners} x {plan.config.timesteps_per_proc:,} steps"
        )
    return plan.changed(*notes)


def _small_batch_notes(plan: Plan) -> list[str]:
    """Hard mode on one rank has a quarter of the paper's batch, and scores far lower."""
    config, name = plan.config, "hard-500" if plan.config.num_levels else "hard-all"
    envs, papers = config.num_envs * plan.learners, PRESETS[name].global_envs
    if not config.is_procgen or config.distribution_mode != "hard" or envs >= papers:
        return []
    return [
        f"the paper trains hard mode on {papers} environments, and {envs} score far lower: "
        f"--preset {name} has its batch on any number of ranks"
    ]


def plan_for_roles(settings: Mapping[str, Any], roles: Sequence[str]) -> Plan:
    config = TrainConfig(**settings)
    learners = roles.count(LEARNER)
    budgets = {name: getattr(config, name) for name in BUDGETS if name in settings}
    total = global_budget(budgets, learners) or config.timesteps_per_proc * learners
    if total < config.batch * learners:
        flag, sharers = (BUDGETS[1], learners) if config.global_timesteps else (BUDGETS[0], 1)
        raise UsageError(
            f"--{flag} {getattr(config, flag)} is less than one update: "
            f"use at least {config.batch * sharers}"
        )
    seed = secrets.randbits(31) if config.seed is None else config.seed
    return Plan(config, tuple(roles)).changed(
        seed=seed, timesteps_per_proc=total // learners, global_timesteps=total
    )


def global_budget(settings: Mapping[str, Any], learners: int) -> int | None:
    """The budget over all learners, from whichever of the two flags is there."""
    each, total = (settings.get(name) for name in BUDGETS)
    for name, steps in zip(BUDGETS, (each, total), strict=True):
        if steps and steps > MOST_STEPS:
            raise UsageError(f"--{name} {steps} is not allowed: use at most 1e15")
    if each and total:
        raise UsageError(
            f"--timesteps_per_proc {each} and --global_timesteps {total} both set the budget: "
            "give one of them"
        )
    return each * learners if each else total


def with_preset(given: Mapping[str, Any], learners: int) -> dict[str, Any]:
    """Fill in the settings of the preset, if there is one, beneath the given ones."""
    algorithm = A2C if "a2c" in (given.get("preset") or "").split(",") else {}
    if not (name := experiment_in(given.get("preset"))):
        return algorithm | dict(given)
    settings = PRESETS[name]._asdict() | algorithm
    global_envs = settings.pop("global_envs")
    if "num_envs" not in given:
        settings["num_envs"] = split_envs(global_envs, learners, f"--preset {name}")
    if "timesteps_per_proc" in given:
        del settings["global_timesteps"]
    return settings | dict(given)


def split_envs(global_envs: int, learners: int, owner: str) -> int:
    if global_envs % learners:
        fitting = [n for n in range(1, min(global_envs, 256) + 1) if global_envs % n == 0]
        raise UsageError(
            f"{owner} has {global_envs} environments, which {learners} learners do not divide: "
            f"use {', '.join(map(str, fitting))} learners"
        )
    return global_envs // learners


def idle_flag_notes(given: Mapping[str, Any], plan: Plan) -> list[str]:
    """Warnings about flags that have no effect."""
    config, notes = plan.config, []
    if given.get("test_worker_interval") and TEST_WORKER not in plan.roles:
        notes.append(
            f"warning: --test_worker_interval {config.test_worker_interval} yields no test worker "
            f"on {len(plan.roles)} rank(s)"
        )
    if config.curriculum != "plr":
        idle = [name for name in ("plr_temperature", "plr_staleness") if name in given]
        notes += [f"warning: --{name} has no effect without --curriculum plr" for name in idle]
    if config.start_level and not config.num_levels:
        notes.append(
            f"warning: Procgen ignores --start_level {config.start_level} with unlimited levels"
        )
    return notes
