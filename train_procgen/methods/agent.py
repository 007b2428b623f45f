"""`Agent`: one rank's worker, with the algorithm and add-ons that train its network."""

from collections.abc import Mapping
from functools import partial

from train_procgen.arrays import State
from train_procgen.core.attributes import Attributes
from train_procgen.core.learner import MAIN_LEARNER, Learners
from train_procgen.core.policy import Hook
from train_procgen.core.schedules import Schedule, Schedules
from train_procgen.core.worker import Worker
from train_procgen.errors import UsageError
from train_procgen.methods.base import Part, Services, key_of
from train_procgen.methods.hooks import overrides
from train_procgen.methods.parts import Method, hooks_named, logit_hooks
from train_procgen.networks.keras_module import seeded_keras
from train_procgen.runtime.seeds import random_stream
from train_procgen.settings.user_code import OPTIMIZERS


class Agent:
    """Sets the method's parts up. All ranks construct it together, and get the same weights.

    `functions` are schedules that take the place of the settings of the same names. `policy` is the
    worker's, with the add-ons' action logits that apply on this rank. The learners of a resumed run
    keep their `optimizers`.
    """

    def __init__(
        self,
        worker: Worker,
        method: Method,
        functions: Mapping[str, Schedule] | None = None,
        optimizers: Mapping[str, str] | None = None,
    ) -> None:
        self.worker, self.algorithm, self.addons = worker, method.algorithm, method.addons
        self.needs = method.needs(is_learner=worker.group.is_learner)
        hooks = logit_hooks(self.addons, evaluating=not worker.group.is_learner)
        self.policy = worker.policy.with_hooks(hooks)
        self.learners = Learners(worker, self.policy, "seeds" in self.needs)
        self.schedules = Schedules(worker.config, functions or {})
        self.parts, self.attributes = method.parts, dict[str, Attributes]()
        kept = {learner: name for learner, name in (optimizers or {}).items() if name in OPTIMIZERS}
        services = Services(worker, self.learners, self.schedules, method.code, kept)
        for addon in self.addons:
            self._set_up(addon, services)
        self.learners.losses = hooks_named("loss", self.addons)
        self.learners.transforms = [
            Hook(f"{type(addon).__name__}.transform", partial(addon.transform, rng=addon.rng))
            for addon in self.addons
            if overrides(addon, "transform")
        ]
        self._set_up(self.algorithm, services)
        if MAIN_LEARNER not in self.learners:
            raise UsageError(f"the algorithm's setup must add a learner named {MAIN_LEARNER}")
        self.learners.require_all_trained()
        self.learners.require_all_used()
        worker.share_weights()

    @property
    def end_request(self) -> tuple[str, str] | None:
        """The class that has called `end_run` on this rank, if any has, and its reason."""
        requests = ((type(part).__name__, part._end_reason) for part in self.parts)
        return next(((name, reason) for name, reason in requests if reason is not None), None)

    def export_state(self) -> State:
        """A copy of what is this rank's own. Weights and optimizers are alike on all learners."""
        parts = {key: attributes.export_state() for key, attributes in self.attributes.items()}
        return {"streams": self.worker.streams.export_state(), "parts": parts}

    def made_otherwise(self, state: State, *, mid_episode: bool) -> list[str]:
        """The attributes that setup has made with other values than it did in the stored run."""
        without = () if mid_episode else ("env_state",)
        return [
            name
            for key, attributes in self.attributes.items()
            for name in attributes.made_otherwise(state["parts"].get(key, {}), without=without)
        ]

    def restore_state(self, state: State, *, mid_episode: bool) -> list[str]:
        """Return the attributes that could not be restored, for lack of their objects."""
        self.worker.streams.restore_state(state["streams"])
        without = () if mid_episode else ("env_state",)
        return [
            name
            for key, attributes in self.attributes.items()
            for name in attributes.restore_state(state["parts"].get(key, {}), without=without)
        ]

    def _set_up(self, part: Part, services: Services) -> None:
        worker, key = self.worker, key_of(part)
        attributes = self.attributes[key] = Attributes(part, ("state", "env_state"))
        self.policy.watched.append(attributes)
        rng = random_stream(worker.config.seed, "weights", key)
        with worker.on_device(), seeded_keras(rng):
            part._attach(services)
        worker.network.require_added(vars(part), type(part).__name__)
        attributes.adopt()
        attributes.note_setup()
