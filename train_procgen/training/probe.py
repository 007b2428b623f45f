"""Evaluates a method's loss on one batch, without training or writing anything."""

from collections.abc import Sequence
from typing import NamedTuple

from train_procgen.arrays import Array, Batch, Metrics
from train_procgen.core.batch import flatten
from train_procgen.errors import UsageError
from train_procgen.runtime.ranks import Ranks
from train_procgen.runtime.workers import WorkerGroup
from train_procgen.settings.resolve import Layer
from train_procgen.training.launch import Run
from train_procgen.training.start import find_start
from train_procgen.training.trainer import Trainer


class LossProbe(NamedTuple):
    terms: Metrics  # the mean of each logged term, and of "loss", which is minimized
    gradients: dict[str, Array]  # of "loss", before clipping, by the names of the learner's weights
    weights: dict[str, Array]
    batch: Batch  # as it was before any transform


def probe(layers: Sequence[Layer], batch: Batch | None, learner: str) -> LossProbe:
    """Build the method on this rank alone. Without a `batch`, play one rollout to get one."""
    world = Ranks.alone()
    start = find_start(layers, world, 1)
    agent = Run(start, WorkerGroup(world), []).agent
    if learner not in agent.learners:
        raise UsageError(f"the method's learners are {', '.join(agent.learners)}, not {learner}")
    if batch is None:
        batch = dict(flatten(Trainer(agent, start.spec).collect()))
    batch = {name: agent.schedules.current(name) for name in ("cliprange", "ent_coef")} | batch
    terms, gradients = agent.learners[learner].probe(batch)
    return LossProbe(terms, gradients, agent.worker.network.get_weights(), batch)
