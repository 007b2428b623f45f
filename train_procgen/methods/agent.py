"""One rank's network, with the algorithm, add-ons and learners that train it."""

from __future__ import annotations

from typing import TypeVar

import numpy as np

from train_procgen.arrays import Array, Batch, Metrics, State
from train_procgen.core.batch import leading_shape
from train_procgen.core.device_rollout import ObsStore
from train_procgen.core.engines import CompiledFunction, StreamEngine, XlaEngine
from train_procgen.core.learner import Learner
from train_procgen.core.state import checked_copy
from train_procgen.core.stopwatch import Stopwatch
from train_procgen.errors import RunError, UsageError
from train_procgen.methods.base import MAIN_LEARNER, Addon, Algorithm, key_of
from train_procgen.networks.compute import Compute
from train_procgen.networks.dropout import draw_keys
from train_procgen.networks.keras_module import seeded_keras
from train_procgen.networks.network import Network
from train_procgen.runtime.backend import tf
from train_procgen.runtime.seeds import random_stream
from train_procgen.runtime.stopping import Poll, never
from train_procgen.runtime.workers import WorkerGroup
from train_procgen.settings.level_history import History
from train_procgen.settings.training import TrainConfig

T = TypeVar("T")


class Agent:
    """An agent that only acts has no algorithm and no add-ons."""

    def __init__(
        self, config: TrainConfig, network: Network, compute: Compute, workers: WorkerGroup
    ) -> None:
        self.config, self.network, self.compute, self.workers = config, network, compute, workers
        self.engine = XlaEngine(compute) if compute.xla else StreamEngine(compute)
        self.stopwatch = Stopwatch()
        self.poll: Poll = never  # the training loop sets it
        self.scheduled: Metrics = {}  # this update's values of the options that have schedules
        self.trained_on: History = []
        self.optimizer_steps = 0  # over all learners, since this process built the agent
        self.algorithm: Algorithm | None = None
        self.addons: list[Addon] = []
        self.learners: dict[str, Learner] = {}
        self.claimed: set[str] = set()  # the variables that are some learner's alone
        self._streams: dict[str, np.random.Generator] = {}
        self.rng = self.random_stream("agent")
        self.dropout = config.dropout if workers.is_learner else 0.0
        self._forward = self.engine.compile(self._trace_forward)

    def attach(self, algorithm: Algorithm, addons: list[Addon]) -> None:
        """Set the parts up. The add-ons come first, as the algorithm's learners include them."""
        self.algorithm, self.addons = algorithm, addons
        for part in self.parts:
            with seeded_keras(random_stream(self.config.seed, "weights", key_of(part))):
                part._attach(self)
            self.network.require_added(vars(part), type(part).__name__)
        if MAIN_LEARNER not in self.learners:
            raise UsageError(f"the algorithm's setup must add a learner named {MAIN_LEARNER}")
        self.require_all_trained()

    def unclaimed_variables(self) -> dict[str, tf.Variable]:
        """The trainable variables that are left for a learner that names none."""
        return {name: v for name, v in self.network.trainable.items() if name not in self.claimed}

    def require_all_trained(self) -> None:
        """Refuse a trainable variable that no learner has, or that no loss is seen to reach."""
        reached = {
            n for each in self.learners.values() for n in each.variables.keys() - each.unreached
        }
        modules = [module for module in self.network.modules if module.has_training_mode]
        users = {name for module in modules for name in module.trainable}
        for name in sorted((users - reached) | self.unclaimed_variables().keys()):
            raise UsageError(
                f"nothing would train the variable {name}: use it in the loss of a learner that "
                "has it, or set its layer's trainable to False"
            )

    @property
    def parts(self) -> list[Addon | Algorithm]:
        return [*self.addons, *filter(None, [self.algorithm])]

    @property
    def needs(self) -> set[str]:
        """The optional entries of a batch that this rank's parts have asked for."""
        parts = self.parts if self.workers.is_learner else filter(None, [self.algorithm])
        return {entry for part in parts for entry in part.needs}

    @property
    def reads_obs_on_host(self) -> bool:
        """Whether any of this rank's parts may read a rollout's observations outside a loss."""
        parts = self.parts if self.workers.is_learner else filter(None, [self.algorithm])
        return "next_obs" in self.needs or any(part._may_read_obs() for part in parts)

    def random_stream(self, name: str) -> np.random.Generator:
        """This rank's stream of that name, which is saved with the run."""
        if name not in self._streams:
            self._streams[name] = self.workers.random_stream(self.config.seed, name)
        return self._streams[name]

    def forward(
        self, inputs: Batch, *, pad: bool = False, compiled: CompiledFunction | None = None
    ) -> tuple[Array, Array, Array | None]:
        """Run the network for one step, and return the logits, values and next LSTM states.

        `inputs` has normalised "obs", and may have "dropout_keys" and "states". `compiled` is a
        function from `compile_recording`.
        """
        given = {name: value for name, value in inputs.items() if value is not None}
        output = (compiled or self._forward).concatenate(given, pad=pad)
        size = 2 * self.network.spec.lstm
        if not np.isfinite(output).all():
            raise RunError(
                "the network's output is not finite. Either the observations are not, or the "
                "weights have diverged: the learning rate may be too high"
            )
        return output[:, size:-1], output[:, -1].copy(), output[:, :size].copy() if size else None

    def compile_recording(self, store: ObsStore) -> CompiledFunction:
        """A forward pass that, in the same call, leaves its observations in `store`."""

        def trace(inputs: Batch) -> tf.Tensor:
            store.record(inputs["obs"])
            return self._trace_forward(inputs)

        return self.engine.compile(trace)

    def _trace_forward(self, inputs: Batch) -> tf.Tensor:
        """All outputs as one tensor, so that they leave a GPU in one transfer."""
        outputs = self.network(inputs)
        states = [outputs.states] if self.network.spec.lstm else []
        return tf.concat([*states, outputs.logits, outputs.values[:, None]], axis=1)

    def draw_noise(self, minibatch: Batch) -> Batch:
        """The random inputs that a minibatch needs and did not bring from the rollout."""
        count, noise = leading_shape(minibatch)[0], {}
        if self.dropout and "dropout_keys" not in minibatch:
            noise["dropout_keys"] = draw_keys(self.rng, count, self.dropout)
        if "seeds" in self.needs or any(module.is_random for module in self.network.modules):
            noise["seeds"] = self.random_stream("seeds").integers(
                2**31, size=(count, 2), dtype="i4"
            )
        return noise

    def gather(self, value: T) -> list[T]:
        """Return the values of all ranks that have this one's role. They call this together."""
        with self.workers.peers.together():  # none must be left waiting for one that has stopped
            pass
        return self.workers.peers.exchange(value)

    def share_weights(self) -> None:
        """Give every rank the first learner's weights. All ranks call this together."""
        world = self.workers.world
        if world.size > 1:
            weights = world.from_root(self.network.get_weights)
            if not world.is_root:
                self.network.set_weights(weights)

    def export_state(self) -> State:
        """A copy of what is this rank's own. Weights and optimizers are alike on all learners."""
        parts = {
            key_of(part): {
                name: checked_copy(getattr(part, name), f"{type(part).__name__}.{name}")
                for name in ("state", "env_state")
            }
            for part in self.parts
        }
        streams = {name: rng.bit_generator.state for name, rng in self._streams.items()}
        return {"streams": streams, "parts": parts}

    def restore_state(self, state: State, *, mid_episode: bool) -> None:
        for name, stream in state["streams"].items():
            self.random_stream(name).bit_generator.state = stream
        for part in self.parts:
            stored = state["parts"].get(key_of(part), {})
            part.state.update(stored.get("state", {}))
            if mid_episode:
                part.env_state.update(stored.get("env_state", {}))

    def reseed(self, update: int) -> None:
        """Start new random streams, for a rank that cannot continue its own."""
        for name, rng in self._streams.items():
            fresh = self.workers.random_stream(self.config.seed, name, update)
            rng.bit_generator.state = fresh.bit_generator.state
