"""One rank's copy of the model: it acts, and it learns from minibatches with the other learners."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from train_procgen.arrays import Array, State
from train_procgen.config.algorithm import STAT_NAMES, PPOConfig
from train_procgen.config.network import CONVOLUTIONAL
from train_procgen.config.seeds import random_stream
from train_procgen.errors import RunError, UsageError
from train_procgen.networks.custom import NetworkFunction
from train_procgen.networks.dropout import NO_DROPOUT, draw_keys
from train_procgen.networks.policy import Policy
from train_procgen.networks.spec import NetworkSpec
from train_procgen.parallel.compute import Compute
from train_procgen.parallel.stopping import never
from train_procgen.parallel.team import Team
from train_procgen.ppo2.advantages import standardise
from train_procgen.ppo2.engines import Engine, Poll, StreamEngine, XlaEngine
from train_procgen.ppo2.losses import Targets, stats_without_a_pass
from train_procgen.ppo2.masks import MaskMemory
from train_procgen.ppo2.objective import Objective
from train_procgen.ppo2.optimizers import Optimizer
from train_procgen.ppo2.regularizers import Regularizer
from train_procgen.ppo2.stopwatch import Stopwatch


class Agent:
    """Building one is collective: every rank of the team starts from the root's weights.

    Its `frames` are the network's input: stacked, and through `policy.scale`. Its `states` are the
    LSTM's, zeroed where an episode begins, or None without one.
    """

    def __init__(
        self,
        spec: NetworkSpec,
        config: PPOConfig,
        compute: Compute,
        team: Team,
        seed: int | None,
        make_trunk: NetworkFunction | None = None,
        own_regularizers: Mapping[str, Regularizer] | None = None,
    ) -> None:
        if config.dropout and spec.trunk not in CONVOLUTIONAL:
            raise UsageError(f"dropout has its place in the IMPALA network, not a {spec.trunk} one")
        self.config, self.compute, self.team = config, compute, team
        self.policy = Policy(spec, compute, random_stream(seed, "weights"), make_trunk)
        self.optimizer = Optimizer(self.policy.trainable, config, compute)
        objective = Objective(self.policy, config, own_regularizers or {})
        self.engine: Engine = (XlaEngine if compute.xla else StreamEngine)(objective, compute)
        self.rng = random_stream(seed, "agent", *team.seat)
        self.stopwatch = Stopwatch()
        self.dropout = config.dropout if team.is_learner else 0.0
        keeps_masks = self.dropout and config.dropout_masks == "rollout"
        self._masks = MaskMemory() if keeps_masks else None
        self.share_weights()

    def first_states(self, count: int) -> Array | None:
        units = self.policy.spec.lstm
        return np.zeros((count, 2 * units), np.float32) if units else None

    def look(
        self, frames: Array, dropout_keys: Array | None, states: Array | None
    ) -> tuple[Array, Array, Array | None]:
        """The logits, the values and the next states."""
        output, size = self.engine.forward(frames, dropout_keys, states), 2 * self.policy.spec.lstm
        return output[:, size:-1], output[:, -1].copy(), output[:, :size].copy() if size else None

    def act(
        self,
        frames: Array,
        states: Array | None,
        *,
        training: bool,
        rng: np.random.Generator | None = None,
    ) -> tuple[Array, Array, Array | None, Array]:
        """Sampled actions, values, next states, and the actions' neglogps.

        `training` turns dropout on.
        """
        keys = self._draw_keys(len(frames)) if training else None
        logits, values, states = self.look(frames, keys, states)
        self.engine.keep_last()
        actions, neglogps = self.policy.distribution.draw(logits, rng or self.rng)
        if self._masks and keys is not None:
            self._masks.remember(frames, actions, neglogps, keys)
        return actions, values, states, neglogps

    def value(self, frames: Array, states: Array | None, *, training: bool) -> Array:
        return self.look(frames, self._draw_keys(len(frames)) if training else None, states)[1]

    def learn(
        self,
        frames: Array,
        samples: Targets,
        minibatches: Iterable[Array],
        lr: float,
        cliprange: float,
        poll: Poll = never,
    ) -> tuple[dict[str, float], int]:
        """Take a step on each minibatch of rows. Return this rank's mean stats, and the steps.

        Collective over the learners. A test worker only reads its stats off the samples.
        """
        if not self.team.is_learner:
            stats = stats_without_a_pass(self._standardised(samples), self.config)
            return dict(zip(STAT_NAMES, stats.tolist(), strict=True)), 0
        staged = self.engine.stage(frames)
        if self._masks:
            keys = self._masks.recall(frames, samples.actions, samples.neglogps)
            samples = samples._replace(dropout_keys=keys)
        figures, taken = [], list[Any]()
        for rows in minibatches:
            own, flat = self._gradient(staged, rows, samples, cliprange, poll)
            figures.append(own)
            if taken and self._has_moved_enough(flat):
                break
            with self.stopwatch.timing("optimizer"):
                taken.append(self.optimizer.apply(flat, lr))
        with self.stopwatch.timing("gradient"):  # on a GPU, this is where the queue is waited for
            if not all(taken):
                raise RunError(
                    "a loss or gradient was not finite, and was kept from the weights. "
                    "The learning rate may be too high"
                )
        means = np.mean([np.asarray(own) for own in figures], 0, dtype=np.float64)
        return dict(zip(self.config.stat_names, means.tolist(), strict=True)), len(taken)

    def _gradient(
        self, staged: Any, rows: Array, samples: Targets, cliprange: float, poll: Poll
    ) -> tuple[Any, Any]:
        """This rank's stats, and the flat buffer averaged over the learners."""
        learners, timing = self.team.peers, self.stopwatch.timing
        targets = self._standardised(samples.take(rows))
        if not self._masks:
            targets = targets._replace(dropout_keys=self._draw_keys(len(rows)))
        if self.config.regularizer:
            seeds = self.rng.integers(2**31, size=(len(rows), 2), dtype=np.int32)
            targets = targets._replace(seeds=seeds)
        with timing("allreduce"):
            with learners.together(), timing("gradient"):
                flat = self.engine.gradient(staged, rows, targets, cliprange, poll)
                stats = flat[-len(self.config.stat_names) :] + 0  # a view would keep all of `flat`
            if learners.size > 1:
                flat = learners.sum(np.asarray(flat) * np.float32(self.team.gradient_share))
        return stats, flat

    def _has_moved_enough(self, flat: Any) -> bool:
        """Collective: whether the learners' mean approxkl is past the target."""
        target, names = self.config.target_kl, self.config.stat_names
        if target is None:
            return False
        return self.team.peers.broadcast(float(flat[names.index("approxkl") - len(names)]) > target)

    def _standardised(self, targets: Targets) -> Targets:
        if not self.config.standardize_advantages:
            return targets
        return targets._replace(advantages=standardise(targets.advantages))

    def _draw_keys(self, count: int) -> Array | None:
        return draw_keys(self.rng, count, self.dropout) if self.dropout else None

    def share_weights(self) -> None:
        """Collective: give every rank the root's weights."""
        world = self.team.world
        if world.size > 1:
            weights = world.from_root(self.policy.get_weights)
            if not world.is_root:
                self.policy.set_weights(weights)

    def compile(self) -> None:
        """Trace the passes now, so that no update is slow to time or to interrupt. No effects."""
        if self.compute.xla:  # it compiles for the real shapes only
            return
        spec, states = self.policy.spec, self.first_states(1)
        frames = np.zeros((1, *spec.input_shape), spec.dtype)
        keys = NO_DROPOUT[None] if self.dropout else None
        logits, zero, _ = self.look(frames, keys, states)
        if self.team.is_learner:
            actions = self.policy.distribution.likeliest(logits)
            targets = Targets.of(zero, actions, zero, zero, zero, states)._replace(
                dropout_keys=keys,
                seeds=np.zeros((1, 2), np.int32) if self.config.regularizer else None,
            )
            flat = self.engine.gradient(frames, np.zeros(1, int), targets, 0, never)
            self.optimizer.apply(np.full_like(flat, np.nan), 0)  # a step that is never taken

    def restore(self, weights: dict[str, Array], optimizer: State | None) -> None:
        self.policy.set_weights(weights)
        self.optimizer.restore_state(optimizer)
