"""Loads stored agents, one after another, and has the ranks play episodes with them."""

import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

from train_procgen.core.policy import Policy
from train_procgen.core.worker import make_worker
from train_procgen.errors import UsageError
from train_procgen.evaluation.actors import Actor, play_on_ranks
from train_procgen.evaluation.episodes import Episode
from train_procgen.evaluation.levels import Task
from train_procgen.evaluation.request import protocol_for
from train_procgen.evaluation.targets import Source, Target, open_targets
from train_procgen.methods.base import Addon
from train_procgen.methods.parts import make_evaluation_addons
from train_procgen.networks.spec import CUSTOM, NetworkSpec
from train_procgen.runtime.host import refuse_absent_gpu
from train_procgen.runtime.ranks import Ranks
from train_procgen.runtime.workers import WorkerGroup
from train_procgen.settings.evaluation import AgentConfig
from train_procgen.settings.training import ComputeConfig, TrainConfig
from train_procgen.settings.user_code import UserCode
from train_procgen.storage.checkpoint import Checkpoint
from train_procgen.storage.lookup import open_checkpoint
from train_procgen.storage.record import package_versions
from train_procgen.storage.weights import restore

log = logging.getLogger(__name__)
# From a title and a total to a function of how much is done and a remark.
Progress = Callable[[str, int | None], AbstractContextManager[Callable[[int, str], None]]]


def no_progress(title: str, total: int | None) -> Any:
    return nullcontext(lambda done, remark: None)


class Evaluator:
    """`given` are the options that the user gave. All ranks call the methods together."""

    def __init__(
        self, given: Mapping[str, Any], world: Ranks, progress: Progress = no_progress
    ) -> None:
        self.given, self.config, self.world = given, AgentConfig.pick(given), world
        self.progress: Progress = progress if world.is_root else no_progress
        self._hardware = TrainConfig(**ComputeConfig.pick(given).as_dict())
        self._code = UserCode(given)
        self._policy: Policy | None = None
        self._accepted = self._code.digests() if self.config.accept_code_change else None

    def open(
        self,
        sources: Sequence[Source],
        outputs: Mapping[str, str | None],
        levels: Mapping[str, int] | None = None,
        only: tuple[int, ...] = (),
    ) -> list[Target]:
        """Find what to play, and refuse bad input. The arguments are those of `open_targets`."""
        self.world.from_root(
            lambda: refuse_absent_gpu(self._hardware.device, self._hardware.precision)
        )
        found = self.world.from_root(
            lambda: open_targets(sources, self.given, outputs, levels, only)
        )
        changes_game = not all(target.plays_its_own_game for target in found)
        self.protocol = protocol_for(self.given, changes_game=changes_game)
        return found

    def each(self, targets: Sequence[Target]) -> Iterator[tuple[Target, Policy]]:
        """Load the targets in turn. One that training has pruned meanwhile is left out.

        Consecutive targets that have the same network share a policy, which is compiled once.
        """
        for target in targets:
            if checkpoint := target.checkpoint or self.world.from_root(partial(_read, target)):
                if self._policy is None or self._policy.network.spec != target.network:
                    self._policy = self._make_policy(target.network)
                restore(self._policy.network, {}, checkpoint, target.path)
                yield target, self._policy

    def own_policy(self, target: Target) -> Policy:
        """Load a target into a policy that no other target shares, to play beside others."""
        policy = self._make_policy(target.network)
        restore(policy.network, {}, target.checkpoint or open_checkpoint(target.path), target.path)
        return policy

    def _make_policy(self, network: NetworkSpec) -> Policy:
        trunk = self._code.trunk if network.trunk == CUSTOM else None
        return make_worker(self._hardware, network, WorkerGroup(self.world), trunk).policy

    def addons(self, target: Target) -> list[Addon]:
        return make_evaluation_addons(target.settings, self._code, self.given)

    def play(self, title: str, tasks: Sequence[Task], actor: Actor) -> list[Episode]:
        """Return the episodes on the root, and an empty list elsewhere."""
        with self.progress(title, len(tasks)) as advance:
            return play_on_ranks(self.world, tasks, actor, on_progress=lambda n: advance(n, ""))

    def method(self) -> dict[str, Any]:
        """The settings that, with a result's own fields, give the same numbers again."""
        return {
            name: value for name, value in vars(self.protocol).items() if name != "episodes"
        } | {
            "accepted_code": self._accepted,
            "precision": self._policy and self._policy.compute.precision,
            "kernel": self._policy and self._policy.compute.kernel,
            "versions": package_versions(),
        }


def _read(target: Target) -> Checkpoint | None:
    try:
        return replace(open_checkpoint(target.path), optimizer=None, progress=None)
    except UsageError as error:
        log.warning(f"{error}; passing over it")
        return None
