"""Loads stored agents, one after another, and lets the ranks play episodes with them."""

from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from typing import Any

from train_procgen.config.algorithm import PPOConfig
from train_procgen.config.importing import import_network
from train_procgen.config.scoring import PlayConfig
from train_procgen.config.training import ComputeConfig
from train_procgen.evaluation.episodes import Actor, Episode, play_shared
from train_procgen.evaluation.levels import LevelSet, Task
from train_procgen.jobs.saving import restore
from train_procgen.jobs.subjects import Subject
from train_procgen.networks.spec import CUSTOM
from train_procgen.parallel.compute import choose_compute
from train_procgen.parallel.ranks import Ranks
from train_procgen.parallel.team import Team
from train_procgen.ppo2.agent import Agent
from train_procgen.runs.record import package_versions
from train_procgen.terminal.screen import progress_bar


class Stage:
    """All methods are collective."""

    def __init__(self, given: Mapping[str, Any], world: Ranks) -> None:
        self.config, self.world = PlayConfig.pick(given), world
        self._team = Team(world)
        self._compute = choose_compute(ComputeConfig.pick(given), self._team)
        self._agent: Agent | None = None

    def agent_of(self, subject: Subject) -> Agent:
        """The agent before is reused if it fits, which spares compiling again."""
        network = subject.checkpoint.network
        if self._agent is None or self._agent.policy.spec != network:
            make_trunk = import_network(self.config.network) if network.trunk == CUSTOM else None
            self._agent = Agent(network, PPOConfig(), self._compute, self._team, 0, make_trunk)
        restore(self._agent, subject.checkpoint, subject.path)
        return self._agent

    def play(self, title: str, tasks: Sequence[Task], actor: Actor) -> list[Episode]:
        """The episodes on the root, and an empty list elsewhere."""
        silent = nullcontext(lambda done, remark: None)
        with progress_bar(title, len(tasks)) if self.world.is_root else silent as advance:
            return play_shared(self.world, tasks, actor, on_progress=lambda n: advance(n, ""))

    def method(self) -> dict[str, Any]:
        """What it takes, beside the results' own fields, to get the same numbers again."""
        return {
            "seed": self.config.seed,
            "deterministic": self.config.deterministic,
            "precision": self._compute.precision,
            "versions": package_versions(),
        }


def identify(subject: Subject, levels: LevelSet) -> dict[str, Any]:
    """The fields that say whose result this is, and on what."""
    return {
        "run": subject.run,
        "checkpoint": str(subject.path),
        "update": subject.checkpoint.update,
        "levels": levels.name,
        **levels.env.as_dict(),
    }
