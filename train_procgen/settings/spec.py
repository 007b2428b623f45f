"""`RunSpec`, the complete description of a run. `resolve.py` makes it, and nothing changes it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from train_procgen.settings.environment import EnvConfig
from train_procgen.settings.training import TrainConfig
from train_procgen.settings.user_code import UserCode

LEARNER, TEST_WORKER = "learner", "test"


class Stage(NamedTuple):
    """The settings under which one launch of a run trained, of those that a resume may change."""

    global_timesteps: int
    precision: str


@dataclass(frozen=True, kw_only=True)
class RunSpec:
    config: TrainConfig  # with its seed, its precision and both budgets filled in
    roles: tuple[str, ...]  # of each rank: LEARNER or TEST_WORKER
    knows_game: bool = True  # False if `config` does not describe the environment of `learn`
    defaults: Mapping[str, Any] = field(default_factory=dict)  # its algorithm's and add-ons' own
    earlier_stages: tuple[Stage, ...] = ()
    # A run that was read from a file has neither of these.
    chosen: frozenset[str] = frozenset()  # the settings that the user gave for this launch
    code: UserCode = field(default_factory=UserCode, compare=False)

    @classmethod
    def stored(
        cls, settings: Mapping[str, Any], roles: Sequence[str] = (), **more: Any
    ) -> "RunSpec":
        """Describe a run from its stored `settings`. Without `roles`, it has only its learners."""
        config = TrainConfig.pick(settings)
        learners = max(1, (config.global_timesteps or 0) // config.timesteps_per_proc)
        roles = tuple(roles or [LEARNER] * learners)
        return cls(config=config, roles=roles, knows_game="env_name" in settings, **more)

    @property
    def settings(self) -> dict[str, Any]:
        """The settings as they are stored. Those of the game are left out if it is not known."""
        unknown = () if self.knows_game else EnvConfig.names()
        return {name: value for name, value in self.config.as_dict().items() if name not in unknown}

    @property
    def learners(self) -> int:
        return self.roles.count(LEARNER)

    @property
    def global_envs(self) -> int:
        return self.config.num_envs * self.learners

    @property
    def global_batch(self) -> int:
        return self.config.batch * self.learners

    @property
    def global_timesteps(self) -> int:
        return self.config.global_timesteps or self.config.timesteps_per_proc * self.learners

    @property
    def updates(self) -> int:
        return self.config.timesteps_per_proc // self.config.batch
