"""One rank's copy of the model: it acts, and it learns from minibatches with the other learners."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from train_procgen.arrays import Array, State
from train_procgen.config.seeds import random_stream
from train_procgen.config.training import PPOConfig
from train_procgen.errors import RunError, UsageError
from train_procgen.networks import actions as distribution
from train_procgen.networks.custom import NetworkFunction
from train_procgen.networks.dropout import NO_DROPOUT, draw_keys
from train_procgen.networks.policy import Policy
from train_procgen.networks.spec import NetworkSpec
from train_procgen.parallel.compute import Compute
from train_procgen.parallel.stopping import never
from train_procgen.parallel.team import Team
from train_procgen.ppo2.adam import Adam
from train_procgen.ppo2.advantages import standardise
from train_procgen.ppo2.engines import Engine, Poll, StreamEngine, XlaEngine
from train_procgen.ppo2.losses import STAT_NAMES, Targets, stats_without_a_pass
from train_procgen.ppo2.masks import MaskMemory
from train_procgen.ppo2.stopwatch import Stopwatch


class Agent:
    """Building one is collective: every rank of the team starts from the root's weights."""

    def __init__(
        self,
        spec: NetworkSpec,
        config: PPOConfig,
        compute: Compute,
        team: Team,
        seed: int | None,
        make_trunk: NetworkFunction | None = None,
    ) -> None:
        if make_trunk and config.dropout:
            raise UsageError("dropout has its place in the IMPALA network, not in a custom one")
        self.config, self.compute, self.team = config, compute, team
        self.policy = Policy(spec, compute, random_stream(seed, "weights"), make_trunk)
        self.optimizer = Adam(self.policy.trainable, config.max_grad_norm, compute)
        engine = XlaEngine if compute.xla else StreamEngine
        self.engine: Engine = engine(self.policy, config, compute)
        self.rng = random_stream(seed, "agent", *team.seat)
        self.stopwatch = Stopwatch()
        self.dropout = config.dropout if team.is_learner else 0.0
        keeps_masks = self.dropout and config.dropout_masks == "rollout"
        self._masks = MaskMemory() if keeps_masks else None
        self.share_weights()

    def act(
        self, frames: Array, *, training: bool, rng: np.random.Generator | None = None
    ) -> tuple[Array, Array, Array]:
        """Sampled actions, values, and the actions' neglogps. `training` turns dropout on."""
        keys = self._draw_keys(len(frames)) if training else None
        output = self.engine.forward(frames, keys)
        logps = distribution.log_probabilities(output[:, :-1])
        actions = distribution.sample(np.exp(logps), (rng or self.rng).random(len(frames)))
        neglogps = -logps[np.arange(len(frames)), actions].astype(np.float32)
        if self._masks and keys is not None:
            self._masks.remember(frames, actions, neglogps, keys)
        return actions, output[:, -1].copy(), neglogps

    def value(self, frames: Array, *, training: bool) -> Array:
        keys = self._draw_keys(len(frames)) if training else None
        return self.engine.forward(frames, keys)[:, -1].copy()

    def learn(
        self,
        frames: Array,
        samples: Targets,
        minibatches: Iterable[Array],
        lr: float,
        cliprange: float,
        poll: Poll = never,
    ) -> Array:
        """Take one step on each minibatch of rows, and return this rank's mean STAT_NAMES.

        Collective over the learners. A test worker only reads its stats off the samples.
        """
        if not self.team.is_learner:
            centred = samples._replace(advantages=standardise(samples.advantages))
            return stats_without_a_pass(centred)
        staged = self.engine.stage(frames)
        if self._masks:
            keys = self._masks.recall(frames, samples.actions, samples.neglogps)
            samples = samples._replace(dropout_keys=keys)
        steps = [self._step(staged, rows, samples, lr, cliprange, poll) for rows in minibatches]
        with self.stopwatch.timing("gradient"):  # on a GPU, this is where the queue is waited for
            if not all(taken for _, taken in steps):
                raise RunError(
                    "a loss or gradient was not finite, and was kept from the weights. "
                    "The learning rate may be too high"
                )
        stats: Array = np.mean([np.asarray(stats) for stats, _ in steps], 0, dtype=np.float64)
        return stats

    def _step(
        self, staged: Any, rows: Array, samples: Targets, lr: float, cliprange: float, poll: Poll
    ) -> tuple[Any, Any]:
        learners, timing = self.team.peers, self.stopwatch.timing
        targets = samples.take(rows)
        targets = targets._replace(advantages=standardise(targets.advantages))
        if not self._masks:
            targets = targets._replace(dropout_keys=self._draw_keys(len(rows)))
        with timing("allreduce"):
            with learners.together(), timing("gradient"):
                flat = self.engine.gradient(staged, rows, targets, cliprange, poll)
                stats = flat[-len(STAT_NAMES) :] + 0  # a copy: a view would keep all of `flat`
            if learners.size > 1:
                flat = learners.sum(np.asarray(flat) * np.float32(self.team.gradient_share))
        with timing("optimizer"):
            return stats, self.optimizer.apply(flat, lr)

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
        frames = np.zeros((1, *self.policy.spec.frame_shape), np.uint8)
        keys = NO_DROPOUT[None] if self.dropout else None
        self.engine.forward(frames, keys)
        if self.team.is_learner:
            row, zero = np.zeros(1, np.int32), np.zeros(1, np.float32)
            targets = Targets(row, zero, zero, zero, zero, keys)
            flat = self.engine.gradient(frames, row, targets, 0, never)
            self.optimizer.apply(np.full_like(flat, np.nan), 0)  # a step that is never taken

    def restore(self, weights: dict[str, Array], optimizer: State | None) -> None:
        self.policy.set_weights(weights)
        self.optimizer.restore_state(optimizer)
