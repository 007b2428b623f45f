"""What a training run shows: one summary, then a progress bar or a line per update."""

import math
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from train_procgen.cli.results import describe_levels
from train_procgen.cli.screen import console, progress_bar, say
from train_procgen.networks.compute import Compute
from train_procgen.settings.environment import EnvConfig
from train_procgen.settings.plan import LEARNER, TEST_WORKER, Plan

Rows = Mapping[str, Mapping[str, float]]  # by role


def show_summary(
    plan: Plan, settings: Mapping[str, Any], compute: Compute, folder: Path | None
) -> None:
    config, lines = plan.config, {}
    if "env_name" in settings:
        env = EnvConfig.pick(settings)
        lines["game"] = env.title
        lines["levels"] = describe_levels(env)
    lines["method"] = ", ".join([config.algorithm, *(config.addon or ())])
    lines["network"] = config.network
    testers = len(plan.roles) - plan.learners
    lines["ranks"] = f"{plan.learners} learner(s), {testers} test worker(s)"
    lines["global batch"] = (
        f"{plan.global_batch:,} = {plan.learners} x {config.num_envs} environments x "
        f"{config.nsteps} steps, for {plan.updates:,} update(s)"
    )
    lines["precision"] = config.precision
    lines["device"] = compute.describe()
    lines["kernel"] = ", ".join(filter(None, (compute.kernel, compute.instructions)))
    lines["seed"] = str(config.seed)
    lines["folder"] = str(folder or "none")
    say("\n".join(f"{name:<14}{text}" for name, text in lines.items()))
    for note in plan.notes:
        say(note)


class UpdateDisplay:
    """Moves the progress bar on a terminal, and prints lines elsewhere."""

    def __init__(self, plan: Plan, done: int, advance: Callable[[int, str], None]) -> None:
        self._plan, self._first, self._advance = plan, done, advance
        self._start, self._on_terminal = time.monotonic(), console().is_terminal
        self._phase_shown_at = -math.inf

    def show_update(self, rows: Rows) -> None:
        row, plan = rows[LEARNER], self._plan
        update = int(row["misc/nupdates"])
        pace = (time.monotonic() - self._start) / (update - self._first)
        returns = {
            "return": row["eprewmean"],
            "test": rows.get(TEST_WORKER, {}).get("eprewmean"),
            "eval": row.get("eval_eprewmean"),
        }
        parts = [f"{name} {value:.2f}" for name, value in returns.items() if value is not None]
        parts.append(f"{plan.global_batch / pace:,.0f} steps/s")
        parts.append(f"{duration(pace * (plan.updates - update))} left")
        self._phase_shown_at = -math.inf
        if self._on_terminal:
            self._advance(update, "  ".join(parts))
        else:
            steps = f"steps {row['misc/global_timesteps']:,.0f}"
            say("  ".join([f"update {update}/{plan.updates}", steps, *parts]))

    def show_phase(self, update: int, done: int, total: int) -> None:
        """Show how far an algorithm's extra phase is: in a file or pipe, once a minute."""
        text = f"auxiliary phase {done:,}/{total:,}"
        if self._on_terminal:
            self._advance(update, text)
        elif time.monotonic() - self._phase_shown_at > 60:
            self._phase_shown_at = time.monotonic()
            say(f"{text} after update {update}")


@contextmanager
def showing_updates(plan: Plan, done: int) -> Iterator[UpdateDisplay]:
    with progress_bar("update", plan.updates, done, keep=True) as advance:
        yield UpdateDisplay(plan, done, advance)


def duration(seconds: float) -> str:
    minutes, whole_seconds = divmod(round(seconds), 60)
    return f"{minutes // 60:,}:{minutes % 60:02}:{whole_seconds:02}"
