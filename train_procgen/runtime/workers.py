"""The ranks of one run, divided into learners and test workers."""

import math
from typing import SupportsFloat

import numpy as np

from train_procgen.errors import UsageError
from train_procgen.runtime.ranks import Ranks
from train_procgen.runtime.seeds import random_stream
from train_procgen.settings.spec import LEARNER, TEST_WORKER


class WorkerGroup:
    """Each rank gives the `weight` of its gradient. A rank of weight 0 is a test worker.

    `world` is all ranks, and `peers` those that have this rank's role.
    """

    def __init__(self, ranks: Ranks, weight: float = 1.0) -> None:
        weights = ranks.exchange(weight)
        if not all(
            isinstance(w, SupportsFloat) and 0 <= float(w) < math.inf for w in weights
        ) or not any(weights):
            raise UsageError(
                f"mpi_rank_weight is {weights} over the ranks: each must be finite and at least 0, "
                "and one must be above 0, or no rank learns"
            )
        self.roles = tuple(LEARNER if each else TEST_WORKER for each in weights)
        self.role = self.roles[ranks.rank]
        self.is_learner = self.role == LEARNER
        self.has_test_workers = TEST_WORKER in self.roles
        self.gradient_share = weight / sum(weights)
        # Only learners hold the optimizer's state, so the first of them writes the checkpoints.
        self.world = Ranks(ranks.comm, root=self.roles.index(LEARNER))
        self.peers = ranks.split(int(self.is_learner)) if self.has_test_workers else ranks

    def random_stream(self, seed: int | None, purpose: str, *more: int) -> np.random.Generator:
        """A random stream of this rank's own.

        It is seeded by the rank's index within its role, so adding test workers changes no
        learner's results.
        """
        return random_stream(seed, purpose, self.role, self.peers.rank, *more)
