"""Learns the statistics by which a policy standardises its observations."""

from functools import reduce

from train_procgen.arrays import Array
from train_procgen.moments import Moments
from train_procgen.networks.policy import Policy
from train_procgen.parallel.ranks import Ranks


class ObservationScaler:
    def __init__(self, policy: Policy) -> None:
        self._policy, self._before = policy, policy.moments
        self._seen: list[Moments] = []

    def __call__(self, observations: Array) -> Array:
        """Take `observations` into the statistics, and then scale them."""
        if not self._seen:
            self._before = self._policy.moments
        self._seen.append(Moments.of(observations))
        self._policy.moments = self._policy.moments.pooled(self._seen[-1])
        return self._policy.scale(observations)

    def pool(self, learners: Ranks) -> None:
        """Collective: each learner takes in what the others have seen since the last call."""
        everyone, self._seen = learners.exchange(reduce(Moments.pooled, self._seen)), []
        self._policy.moments = reduce(Moments.pooled, everyone, self._before)
