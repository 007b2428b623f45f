"""`Algorithm` and `Addon`: the two kinds of part that a method is made of.

docs/extending.md teaches them by example, and docs/hooks.md is their reference. A rollout is a dict
of [env, step, ...] arrays, and a minibatch is a dict of [sample, ...] arrays.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, TypeVar

import numpy as np

from train_procgen.arrays import Array, Batch, Metrics, State
from train_procgen.core.batch import flatten, leading_shape, require_aligned
from train_procgen.core.buffer import RolloutBuffer
from train_procgen.core.learner import Learner, Learners, Transform
from train_procgen.core.losses import Loss, Terms
from train_procgen.core.optimizers import Optimizer
from train_procgen.core.policy import Hook
from train_procgen.core.schedules import Schedules
from train_procgen.core.stepper import Stepper
from train_procgen.core.worker import Worker
from train_procgen.envs.vec_env import VecEnv
from train_procgen.errors import UsageError
from train_procgen.networks.keras_module import KerasModule
from train_procgen.networks.network import Outputs
from train_procgen.networks.spec import PARTS_PREFIX
from train_procgen.runtime.backend import tf
from train_procgen.settings import options
from train_procgen.settings.kinds import Choice, Kind, Pattern, Real, Truth, Whole
from train_procgen.settings.options import convert, options_of
from train_procgen.settings.training import FLAGS, TrainConfig
from train_procgen.settings.user_code import UserCode

T = TypeVar("T")
_AS_CONFIGURED: Any = object()


def option(
    default: bool | int | float | str,
    help: str,
    *,
    choices: Sequence[bool | int | float | str] | None = None,
    low: float | None = None,
    high: float | None = None,
) -> Any:
    """Declare an option of an algorithm or an add-on, as an attribute of its class.

    The option has the type of `default`. It becomes a flag and a keyword argument of the same
    name, and is stored with the run. `choices` lists the values that are allowed, and `low` and
    `high` bound a number.
    """
    kind: Kind
    if isinstance(default, str):
        if low is not None or high is not None:
            raise UsageError(f"low and high bound a number, and the default {default!r} is text")
        kind = Choice(tuple(map(str, choices))) if choices else Pattern(r"(?s).*", "TEXT", "text")
        return options.option(default, kind, help)
    if isinstance(default, bool):
        kind = Truth()
    elif isinstance(default, int):
        lowest, highest = -1e18 if low is None else low, 1e18 if high is None else high
        kind = Whole(math.ceil(lowest), math.floor(highest))
    elif isinstance(default, float):
        kind = Real(-math.inf if low is None else low, math.inf if high is None else high)
    else:
        raise UsageError(f"an option's default must be a bool, int, float or str, not {default!r}")
    return options.option(default, Choice(tuple(choices), kind) if choices else kind, help)


@dataclass(frozen=True)
class Services:
    """What a run lends to its parts when it sets them up."""

    worker: Worker
    learners: Learners
    schedules: Schedules
    code: UserCode
    optimizers: Mapping[str, str]  # the built-in ones that a resumed run's learners had, by name


class Part:
    """The attributes and helper methods that algorithms and add-ons share.

    config      the run's settings
    state       a dict of this rank's data. It is saved with the run, as other attributes are
    env_state   the same, for values that belong to the episodes in progress. If a resume has to
                restart the episodes, it keeps the values that `setup` gave it
    network     the policy's network, from `setup` on
    rng         a random stream of this part and this rank, from `setup` on
    learner_rank    this rank's place in the lists that `gather` returns, from `setup` on
    """

    needs: ClassVar[tuple[str, ...]] = ()  # of "next_obs", "level_seeds", "seeds", "logits"
    unsupported: ClassVar[tuple[str, ...]] = ()  # settings that must keep their defaults
    _key: ClassVar[str | None] = None  # names its stream and its stored state, if not the class

    def __init__(self, config: TrainConfig) -> None:
        self.config = config
        self.state: State = {}
        self.env_state: State = {}
        self._end_reason: str | None = None
        values = config.part_options or {}
        for name, field in options_of(type(self)).items():
            setattr(self, name, convert(field, values.get(name, field.default)))

    def check(self) -> None:
        """Raise ValueError if the settings cannot work. This runs before anything is built."""

    def setup(self) -> None:
        """Make this part's layers, learners and first state.

        This runs once on every rank, before a checkpoint is loaded.
        """

    def wrap_env(self, env: VecEnv, rng: np.random.Generator) -> VecEnv:
        """Return an `EnvWrapper` around `env`, and give it `rng` as its random stream.

        An algorithm's wrapper is outermost, and applies in training only.
        """
        return env

    def current(self, name: str) -> float:
        """Return this update's "lr", "cliprange" or "ent_coef", with its schedule applied."""
        if tf.inside_function():
            raise UsageError(
                f"a loss is traced once, so current({name!r}) would never change in it: put the "
                "value into the batch as a scalar, or into self.state"
            )
        return self._services.schedules.current(name)

    def add_layer(self, name: str, layer: Any, input_shape: Sequence[int]) -> KerasModule:
        """Make a Keras layer or model part of the run, and return what to call in its place.

        `input_shape` is the shape of one sample. The layer is trained with the policy, unless
        you give the result's `trainable` variables to a learner of their own.
        """
        return self.network.add_layer(name, layer, input_shape)

    def add_learner(
        self,
        name: str,
        loss: Loss,
        variables: Mapping[str, tf.Variable] | None = None,
        *,
        addons: bool | None = None,
        prepare: Transform | None = None,
        optimizer: str | type[Optimizer] | None = None,
        epsilon: float = 1e-5,
        max_grad_norm: float | None = _AS_CONFIGURED,
    ) -> Learner:
        """Return a learner that minimizes `loss` with an optimizer of its own.

        loss        a function of `outputs` and a minibatch, like `Addon.loss`
        variables   what it trains, by name. The default is all that no earlier learner trains.
                    An add-on's learner shares the network's own variables with the algorithm's
        addons      whether the add-ons' transforms and losses apply to it. By default, they apply
                    to the learner "policy" unless another learner asks for them
        prepare     a function that makes the last change to each minibatch
        optimizer   a built-in optimizer's name, or an `Optimizer` class. The default is the run's
        """
        services, config = self._services, self.config
        trained = dict(services.learners.unclaimed if variables is None else variables)
        if not trained or not trained.keys() <= self.network.variables.keys():
            raise UsageError(
                f"the learner {name} must train some of the variables of the network, or of the "
                "layers from add_layer, under their own names"
            )
        code = UserCode({"optimizer": optimizer}) if optimizer else services.code
        chosen = optimizer or services.optimizers.get(name) or config.optimizer
        kind = code.part("optimizer", convert(FLAGS["optimizer"], chosen))
        rule = Stepper(
            trained,
            self.network.statistics_beside(trained),
            services.worker.policy.compute,
            kind(config, epsilon),
            config.max_grad_norm if max_grad_norm is _AS_CONFIGURED else max_grad_norm,
        )
        learner = Learner(
            services.learners,
            name,
            _as_hook(loss),
            rule,
            self.rng,
            addons=addons,
            prepare=[_as_hook(prepare)] if prepare else [],
        )
        claims = [n for n in trained if n.startswith(PARTS_PREFIX) or isinstance(self, Algorithm)]
        return services.learners.add(learner, claims)

    def compile(self, function: Callable[[Outputs, Batch], tf.Tensor]) -> Callable[[Batch], Array]:
        """Compile a function of `outputs` and a minibatch that returns [sample, ...].

        The result maps a rollout to an array of [env, step, ...], without gradients.
        """
        policy, poll = self._services.learners.policy, self._services.worker.poll
        name = _as_hook(function).name
        refusal = UsageError(f"{name} is compiled, so it must return a tensor of [sample, ...]")

        def trace(batch: Batch) -> tf.Tensor:
            result = function(policy.outputs(batch), batch)
            if not tf.is_tensor(result) or result.shape.rank == 0:
                raise refusal
            return result

        compiled = policy.compile(trace)

        def run(rollout: Batch) -> Array:
            require_aligned(rollout, 2, f"the compiled {name} got")
            envs, steps = leading_shape(rollout)[:2]
            if len(rows := compiled.concatenate(flatten(rollout), poll)) != envs * steps:
                raise refusal
            return rows.reshape(envs, steps, *rows.shape[1:])

        return run

    def gather(self, value: T) -> list[T]:
        """Return every learner's `value`, in order of rank. All learners must call this."""
        return self._services.worker.gather(value)

    def end_run(self, reason: str) -> None:
        """Make the present update the run's last. One rank's call ends the run on all ranks."""
        if tf.inside_function():
            raise UsageError(
                f"{type(self).__name__} calls end_run in traced code, which does not see the "
                "values of tensors: call it in a hook such as after_update"
            )
        self._end_reason = str(reason)

    def _attach(self, services: Services) -> None:
        self._services, self.network = services, services.worker.network
        self.rng = services.worker.streams[key_of(self)]
        self.learner_rank = services.worker.group.peers.rank
        self.setup()


class Algorithm(Part):
    """A learning algorithm. A run has exactly one, and its main learner is named "policy"."""

    defaults: ClassVar[Mapping[str, Any]] = {}  # replace the defaults of the train command's flags
    buffer_entries: ClassVar[tuple[str, ...]] = ()  # what `buffer` keeps besides obs and actions
    greedy: ClassVar[bool] = False  # whether the agent takes its best action outside training
    _flag = "algorithm"
    _key = "agent"  # it shuffles minibatches with the stream that samples the actions

    def __init__(self, config: TrainConfig) -> None:
        super().__init__(config)
        self.buffer = RolloutBuffer(self.buffer_size, self.buffer_entries, config.normalize_obs)

    @property
    def value_network(self) -> str:
        """What the value head reads: "shared", "detached" (no gradient) or "separate" features."""
        return "shared"

    @property
    def value_support(self) -> Sequence[float]:
        """The values of the bins, if the value is to be learned as a distribution over them."""
        return ()

    @property
    def buffer_size(self) -> int:
        """How many past rollouts `buffer` must hold. Each is added after its `update`."""
        return 0

    def advantages(self, rollout: Batch) -> Batch:
        """Return "advantages" and "returns", each [env, step]. Test workers call this too."""
        raise NotImplementedError

    def update(self, rollout: Batch) -> Metrics:
        """Learn from a rollout that has its advantages and returns. Return columns for the log."""
        raise NotImplementedError

    def extra_phase(self) -> Iterator[tuple[int, int]]:
        """Do long work before a rollout. Yield the steps done and the total after each step.

        The run can be saved at each yield, and a resume calls this method again. So keep the
        position in `env_state`, and yield after each optimizer step.
        """
        return iter(())

    def test_metrics(self, rollout: Batch) -> Metrics:
        """Return the columns that a test worker logs, as it never calls `update`."""
        return {}


class Addon(Part):
    """A change to the algorithm. A run has any number of add-ons, and every hook is optional.

    The hooks run on the learners only. With `wraps_evaluation`, `wrap_env` and `action_logits` also
    apply to test workers and to every evaluation, where they may use only the settings and options.
    """

    wraps_evaluation: ClassVar[bool] = False
    _flag = "addon"

    def action_logits(self, logits: tf.Tensor) -> tf.Tensor:
        """Return the logits to draw actions from, given the network's, as [sample, ...] tensors.

        The rollout's "neglogps" and every loss's `outputs` have these logits too.
        """
        return logits

    def rewards(self, rollout: Batch) -> Array:
        """Return the rewards to learn from, as [env, step]. The algorithm then scales them."""
        rewards: Array = rollout["rewards"]
        return rewards

    def transform(self, minibatch: Batch, rng: np.random.Generator) -> Batch:
        """Return the minibatch to train on, given one of [sample, ...] NumPy arrays."""
        return minibatch

    def loss(self, outputs: Outputs, batch: Batch) -> Terms:
        """Return named tensors, each [sample] or a scalar. `batch` holds [sample, ...] tensors.

        The term named "loss" is added to the algorithm's loss, and the others are logged.
        """
        return {}

    def after_update(self, rollout: Batch) -> Metrics:
        """Return columns for the log, each one number. The rollout has advantages and returns."""
        return {}


def key_of(part: Part) -> str:
    return part._key or type(part).__name__


def _as_hook(function: Callable[..., Any]) -> Hook:
    name, owner = getattr(function, "__name__", "a function"), getattr(function, "__self__", None)
    return Hook(name if owner is None else f"{type(owner).__name__}.{name}", function)
