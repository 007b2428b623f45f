"""Loads stored agents, one after another, and has the ranks play episodes with them."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

from train_procgen.cli.screen import progress_bar, say
from train_procgen.errors import UsageError
from train_procgen.evaluation.episodes import Episode, EpisodeActor, play_on_ranks
from train_procgen.evaluation.levels import Task
from train_procgen.evaluation.targets import EvalTarget
from train_procgen.methods.agent import Agent
from train_procgen.methods.assembly import evaluation_addons, evaluation_wrappers, user_options
from train_procgen.methods.base import Addon
from train_procgen.runtime.ranks import Ranks
from train_procgen.runtime.workers import WorkerGroup
from train_procgen.settings.evaluation import AgentConfig
from train_procgen.settings.training import ComputeConfig, TrainConfig
from train_procgen.settings.user_code import UserCode
from train_procgen.storage.build import build, restore
from train_procgen.storage.checkpoint import Checkpoint
from train_procgen.storage.lookup import open_checkpoint
from train_procgen.storage.record import package_versions


class Evaluator:
    """All ranks call its methods together."""

    def __init__(self, given: Mapping[str, Any], world: Ranks) -> None:
        self._given, self._code, self._workers = given, UserCode(given), WorkerGroup(world)
        self.config, self.world = AgentConfig.pick(self._code.settings), world
        self._hardware = TrainConfig(**ComputeConfig.pick(given).as_dict())
        self._agent: Agent | None = None

    def each(self, targets: Sequence[EvalTarget]) -> Iterator[tuple[EvalTarget, Agent]]:
        """Load the targets in turn. One that training has pruned meanwhile is left out."""
        for target in targets:
            if checkpoint := target.checkpoint or self.world.from_root(partial(self._read, target)):
                yield target, self.load(replace(target, checkpoint=checkpoint))

    def load(self, target: EvalTarget) -> Agent:
        """The previous agent is reused if it has the same network, which saves compiling again."""
        spec = target.network
        if self._agent is None or self._agent.network.spec != spec:
            self._agent = build(self._hardware, spec, self._workers, self._code, learning=False)
        assert target.checkpoint is not None
        restore(self._agent, target.checkpoint, target.path)
        return self._agent

    @staticmethod
    def _read(target: EvalTarget) -> Checkpoint | None:
        try:
            return replace(open_checkpoint(target.path), optimizer=None, progress=None)
        except UsageError as error:
            say(f"warning: {error}; passing over it")
            return None

    def addons(self, target: EvalTarget) -> list[Addon]:
        return evaluation_addons(target.settings, self._code)

    def play(self, title: str, tasks: Sequence[Task], actor: EpisodeActor) -> list[Episode]:
        """Return the episodes on rank 0, and an empty list elsewhere."""
        silent = nullcontext(lambda done, remark: None)
        with progress_bar(title, len(tasks)) if self.world.is_root else silent as advance:
            return play_on_ranks(self.world, tasks, actor, on_progress=lambda n: advance(n, ""))

    def method(self) -> dict[str, Any]:
        """The settings that, with a result's own fields, give the same numbers again."""
        return {
            "seed": self.config.seed,
            "deterministic": self.config.deterministic,
            "addons": list(evaluation_wrappers({}, self._code)),
            "addon_options": {
                name: self._code.settings[name]
                for fields in user_options(self._given).values()
                for name in fields.keys() & self._code.settings.keys()
            },
            "max_steps": self.config.max_steps,
            "precision": self._agent and self._agent.compute.precision,
            "kernel": self._agent and self._agent.compute.kernel,
            "versions": package_versions(),
        }
