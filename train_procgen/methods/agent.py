"""`Agent`: one rank's worker, with the algorithm and add-ons that train its network."""

from collections.abc import Mapping

from train_procgen.arrays import State, checked_copy
from train_procgen.core.learner import MAIN_LEARNER, Learners
from train_procgen.core.schedules import Schedule, Schedules
from train_procgen.core.worker import Worker
from train_procgen.errors import UsageError
from train_procgen.methods.base import Services, key_of
from train_procgen.methods.parts import Method
from train_procgen.networks.keras_module import seeded_keras
from train_procgen.runtime.seeds import random_stream


class Agent:
    """Sets the method's parts up. All ranks construct it together, and get the same weights.

    `functions` are schedules that take the place of the settings of the same names.
    """

    def __init__(
        self, worker: Worker, method: Method, functions: Mapping[str, Schedule] | None = None
    ) -> None:
        self.worker, self.algorithm, self.addons = worker, method.algorithm, method.addons
        self.needs = method.needs(is_learner=worker.group.is_learner)
        self.learners = Learners(worker, "seeds" in self.needs)
        self.schedules = Schedules(worker.config, functions or {})
        self._parts = method.parts
        services = Services(worker, self.learners, self.schedules, self.addons, method.code)
        for part in self._parts:
            with seeded_keras(random_stream(worker.config.seed, "weights", key_of(part))):
                part._attach(services)
            worker.network.require_added(vars(part), type(part).__name__)
        if MAIN_LEARNER not in self.learners:
            raise UsageError(f"the algorithm's setup must add a learner named {MAIN_LEARNER}")
        self.learners.require_all_trained()
        worker.share_weights()

    def export_state(self) -> State:
        """A copy of what is this rank's own. Weights and optimizers are alike on all learners."""
        parts = {
            key_of(part): {
                name: checked_copy(getattr(part, name), f"{type(part).__name__}.{name}")
                for name in ("state", "env_state")
            }
            for part in self._parts
        }
        return {"streams": self.worker.streams.export_state(), "parts": parts}

    def restore_state(self, state: State, *, mid_episode: bool) -> None:
        self.worker.streams.restore_state(state["streams"])
        for part in self._parts:
            stored = state["parts"].get(key_of(part), {})
            part.state.update(stored.get("state", {}))
            if mid_episode:
                part.env_state.update(stored.get("env_state", {}))
