"""The ranks of one run, divided into learners and test workers."""

from train_procgen.config.plan import LEARNER, TEST_WORKER
from train_procgen.errors import UsageError
from train_procgen.parallel.ranks import Ranks


class Team:
    """Each rank brings the weight of its gradient. A rank of weight 0 is a test worker."""

    def __init__(self, ranks: Ranks, weight: float = 1.0) -> None:
        weights = ranks.exchange(weight)
        if not all(0 <= each < float("inf") for each in weights) or not any(weights):
            raise UsageError(
                f"mpi_rank_weight is {weights} over the ranks: each must be finite and at least 0, "
                "and one must be above 0, or no rank learns"
            )
        self.roles = tuple(LEARNER if each else TEST_WORKER for each in weights)
        self.role = self.roles[ranks.rank]
        self.is_learner = self.role == LEARNER
        self.has_test_workers = TEST_WORKER in self.roles
        self.gradient_share = weight / sum(weights)
        # The root is a learner, because only learners hold the optimiser's state.
        self.world = Ranks(ranks.comm, root=self.roles.index(LEARNER))
        self.peers = ranks.split(int(self.is_learner)) if self.has_test_workers else ranks

    @property
    def seat(self) -> tuple[str, int]:
        """Names this rank's random streams. Adding test workers leaves a learner's seat alone."""
        return self.role, self.peers.rank
