"""`Algorithm` and `Addon`: the two kinds of part that a method is made of.

docs/extending.md teaches them by example, and lists which of their names are public.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, ClassVar, TypeVar

import numpy as np

from train_procgen.arrays import Array, Batch, Metrics, State
from train_procgen.core.batch import flatten, leading_shape
from train_procgen.core.buffer import RolloutBuffer
from train_procgen.core.device_rollout import is_ours
from train_procgen.core.learner import Learner, Loss, Terms
from train_procgen.core.optimizers import Optimizer
from train_procgen.envs.vec_env import VecEnv
from train_procgen.errors import UsageError
from train_procgen.networks.keras_module import KerasModule
from train_procgen.networks.network import Outputs
from train_procgen.networks.spec import PARTS_PREFIX
from train_procgen.runtime.backend import tf
from train_procgen.settings.options import convert
from train_procgen.settings.training import TrainConfig

if TYPE_CHECKING:
    from collections.abc import Iterator

    from train_procgen.methods.agent import Agent

T = TypeVar("T")
MAIN_LEARNER = "policy"
_AS_CONFIGURED: Any = object()


class Part:
    """What an algorithm and an add-on have in common. The run saves and restores all of it.

    `config` has the run's settings. `state` and `env_state` are this rank's own dicts of arrays
    and JSON values. `env_state` is for what belongs to the episodes in progress: if a resume has
    to restart them, it keeps the values that `setup` gave it. From `setup` on, `network` is the
    policy's network and `rng` is a random stream of this part and this rank.
    """

    needs: ClassVar[tuple[str, ...]] = ()  # any of "next_obs", "level_seeds" and "seeds"
    unsupported: ClassVar[tuple[str, ...]] = ()  # settings that must keep their defaults
    _key: ClassVar[str | None] = None  # names its stream and its stored state, if not the class

    def __init__(self, config: TrainConfig) -> None:
        self.config = config
        self.state: State = {}
        self.env_state: State = {}
        for name, field in options_of(type(self)).items():
            setattr(
                self, name, convert(field, (config.part_options or {}).get(name, field.default))
            )

    def _attach(self, agent: Agent) -> None:
        self._agent, self.network = agent, agent.network
        self.rng = agent.random_stream(key_of(self))
        self.setup()

    def _may_read_obs(self) -> bool:
        raise NotImplementedError

    def check(self) -> None:
        """Raise ValueError if the settings cannot work. This runs before anything is built."""

    def setup(self) -> None:
        """Make this part's layers, learners and first state. This runs once on every rank."""

    def current(self, name: str) -> float:
        """The value of `lr`, `cliprange` or `ent_coef` now, with its schedule applied."""
        if tf.inside_function():
            raise UsageError(
                f"a loss is traced once, so current({name!r}) would never change in it: put the "
                "value into the batch, as a scalar"
            )
        return float(self._agent.scheduled.get(name, getattr(self.config, name)))

    def add_layer(self, name: str, layer: Any, input_shape: Sequence[int]) -> KerasModule:
        """Make a Keras layer or model part of the run, and return what to call in its place.

        It is trained with the policy, unless its `trainable` variables go to a learner of their
        own. `input_shape` is that of one sample.
        """
        return self.network.add_layer(name, layer, input_shape)

    def add_learner(
        self,
        name: str,
        loss: Loss,
        variables: Mapping[str, tf.Variable] | None = None,
        *,
        addons: bool = False,
        prepare: Callable[[Batch], Batch] | None = None,
        optimizer: str | None = None,
        epsilon: float = 1e-5,
        max_grad_norm: float | None = _AS_CONFIGURED,
    ) -> Learner:
        """Make a learner with an optimizer of its own, which minimises `loss`.

        It trains `variables`, by default all that no earlier learner trains. An add-on's learner
        shares the network's own variables with the algorithm's. With `addons`, the add-ons'
        transforms and losses apply. `prepare` is the last change to each minibatch.
        `optimizer` is "adam", "rmsprop" or "torch_adam", which is Adam in PyTorch's form.
        """
        agent, config = self._agent, self.config
        if name in agent.learners:
            raise UsageError(f"there are two learners named {name}: rename one of them")
        trained = dict(agent.unclaimed_variables() if variables is None else variables)
        if not trained or not trained.keys() <= self.network.variables.keys():
            raise UsageError(
                f"the learner {name} must train some of the variables of the network, or of the "
                "layers from add_layer, under their own names"
            )
        is_addon = isinstance(self, Addon)
        agent.claimed |= {key for key in trained if key.startswith(PARTS_PREFIX) or not is_addon}
        clip = config.max_grad_norm if max_grad_norm is _AS_CONFIGURED else max_grad_norm
        statistics = self.network.statistics_beside(trained)
        rule = Optimizer(
            trained, statistics, agent.compute, optimizer or config.optimizer, clip, epsilon
        )
        included = agent.addons if addons else []
        # Only the main learner logs the add-ons' terms, so the others need not compute them all.
        losses = [
            addon.loss if name == MAIN_LEARNER else _unlogged(addon.loss) for addon in included
        ]
        transforms: list[Callable[[Batch], Batch]] = [
            partial(addon.transform, rng=addon.rng)
            for addon in included
            if type(addon).transform is not Addon.transform
        ]
        agent.learners[name] = Learner(agent, [loss, *losses], rule, transforms, prepare, self.rng)
        return agent.learners[name]

    def compile(self, function: Callable[[Outputs, Batch], tf.Tensor]) -> Callable[[Batch], Array]:
        """Compile a function that has a loss's arguments and returns one row per sample.

        The result maps a batch of [env, step, ...] arrays to one such array, without gradients.
        """
        agent = self._agent
        compiled = agent.engine.compile(lambda batch: function(agent.network(batch), batch))

        def run(rollout: Batch) -> Array:
            rows = compiled.concatenate(flatten(rollout), agent.poll)
            return rows.reshape(*leading_shape(rollout)[:2], *rows.shape[1:])

        return run

    def gather(self, value: T) -> list[T]:
        """Return every learner's `value`, in order of rank. All of them must call this."""
        return self._agent.gather(value)


class Algorithm(Part):
    """A learning algorithm. A run has exactly one, and its main learner is named "policy"."""

    defaults: ClassVar[Mapping[str, Any]] = {}  # replace those of the train command's flags
    _key = "agent"  # it shuffles minibatches with the stream that samples the actions

    def __init__(self, config: TrainConfig) -> None:
        super().__init__(config)
        self.buffer = RolloutBuffer(self.buffer_size, self.buffer_entries, config.normalize_obs)

    def _may_read_obs(self) -> bool:
        """Ours read them only from `buffer`. Any method of a user's but these two may get them."""
        methods = [
            f for kind in type(self).__mro__[:-1] for f in vars(kind).values() if callable(f)
        ]
        theirs = {getattr(f, "__name__", "") for f in methods if not is_ours(f)}
        return bool(self.buffer.capacity or theirs - {"loss", "check"})

    @property
    def value_network(self) -> str:
        """What the value head reads: "shared", "detached" (no gradient) or "separate" features."""
        return "shared"

    @property
    def buffer_size(self) -> int:
        """How many rollouts `buffer` must hold. Each is added after its `update`."""
        return 0

    buffer_entries: ClassVar[tuple[str, ...]] = ()  # what `buffer` keeps besides obs and actions

    def advantages(self, rollout: Batch) -> Batch:
        """Compute "advantages" and "returns" as [env, step]. Test workers call this too."""
        raise NotImplementedError

    def update(self, rollout: Batch) -> Metrics:
        """Learn from a rollout that has its advantages and returns. Return columns for the log."""
        raise NotImplementedError

    def extra_phase(self) -> Iterator[tuple[int, int]]:
        """Do long work before a rollout, as a generator of how much is done and the total.

        The run can be saved at each yield, and a resume calls this again. So keep the position
        in `env_state`, and yield after each optimizer step.
        """
        return iter(())

    def test_metrics(self, rollout: Batch) -> Metrics:
        """The columns that a test worker logs, as it never calls `update`."""
        return {}


class Addon(Part):
    """A change to the algorithm. A run has any number of them, and every hook is optional.

    The hooks run on the learners only. With `wraps_evaluation`, `wrap_env` also applies to test
    workers and to every evaluation, where it may use nothing but the settings and options.
    """

    wraps_evaluation: ClassVar[bool] = False

    def _may_read_obs(self) -> bool:
        return not all(map(is_ours, (self.rewards, self.transform, self.after_update)))

    def wrap_env(self, env: VecEnv, rng: np.random.Generator) -> VecEnv:
        """Return an `EnvWrapper` around the environment."""
        return env

    def rewards(self, rollout: Batch) -> Array:
        """Return the rewards to learn from, as [env, step]. The algorithm then scales them."""
        rewards: Array = rollout["rewards"]
        return rewards

    def transform(self, minibatch: Batch, rng: np.random.Generator) -> Batch:
        """Change a minibatch of NumPy arrays before its gradient is taken."""
        return minibatch

    def loss(self, outputs: Outputs, batch: Batch) -> Terms:
        """Return named terms. The one named "loss" is minimised, and the others are logged."""
        return {}

    def after_update(self, rollout: Batch) -> Metrics:
        """Return columns for the log. The rollout has its advantages and returns."""
        return {}


def key_of(part: Part) -> str:
    return part._key or type(part).__name__


def options_of(kind: type[Part]) -> dict[str, dataclasses.Field[Any]]:
    """The options that a part's class and its bases declare, by name."""
    attributes = {name: value for base in kind.__mro__[::-1] for name, value in vars(base).items()}
    options = {n: field for n, field in attributes.items() if isinstance(field, dataclasses.Field)}
    for name, field in options.items():
        field.name = name
    return options


def _unlogged(loss: Loss) -> Loss:
    return lambda outputs, batch: {k: v for k, v in loss(outputs, batch).items() if k == "loss"}
