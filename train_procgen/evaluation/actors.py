"""The ways in which an agent can choose its actions: without dropout, or with masks."""

from collections.abc import Sequence

import numpy as np
from scipy.special import entr

from train_procgen.arrays import Array
from train_procgen.evaluation.episodes import Play
from train_procgen.networks.actions import log_probabilities
from train_procgen.networks.dropout import draw_keys
from train_procgen.ppo2.agent import Agent

DISAGREEMENTS = ("action_disagreement", "mutual_information", "value_std")


class Plain:
    """Dropout is off."""

    def __init__(self, agent: Agent, *, deterministic: bool = False) -> None:
        self.batch = 256 if agent.compute.xla else 64 * agent.compute.threads
        self._engine, self._deterministic = agent.engine, deterministic

    def look(self, plays: Sequence[Play]) -> tuple[Array, Array]:
        """The action probabilities and the value of each play's frame."""
        output = self._engine.forward(_frames(plays), None)
        return np.exp(log_probabilities(output[:, :-1])), output[:, -1]

    def decide(self, probabilities: Array) -> Array:
        if self._deterministic:
            probabilities = np.eye(probabilities.shape[1])[probabilities.argmax(axis=1)]
        return probabilities

    def __call__(self, plays: Sequence[Play]) -> Array:
        return self.decide(self.look(plays)[0])


class Masked(Plain):
    """Averages the probabilities of `samples` fresh masks at every step.

    `sums` adds up DISAGREEMENTS over the `steps` frames seen: the share of pairs of masks whose
    likeliest actions differ; the entropy of the mean policy less the masks' mean entropy; and the
    deviation of the value.
    """

    def __init__(self, agent: Agent, rate: float, samples: int, *, deterministic: bool = False):
        super().__init__(agent, deterministic=deterministic)
        self.batch = max(1, 4 * self.batch // samples) if samples > 4 else self.batch
        self._rate, self._samples = rate, samples
        self.sums, self.steps = np.zeros(len(DISAGREEMENTS)), 0

    def look(self, plays: Sequence[Play]) -> tuple[Array, Array]:
        keys = np.concatenate([draw_keys(p.mask_rng, self._samples, self._rate) for p in plays])
        output = self._engine.forward(_frames(plays).repeat(self._samples, axis=0), keys)
        output = output.reshape(len(plays), self._samples, -1)
        probabilities, values = np.exp(log_probabilities(output[..., :-1])), output[..., -1]
        if self._samples > 1:
            self.sums += disagreements(probabilities, values).sum(axis=1)
            self.steps += len(plays)
        return probabilities.mean(axis=1), values.mean(axis=1)


def disagreements(probabilities: Array, values: Array) -> Array:
    """DISAGREEMENTS as [3, frame], from [frame, mask, action] and [frame, mask]."""
    masks, choices = values.shape[1], probabilities.argmax(axis=2)
    differing = (choices[:, :, None] != choices[:, None]).sum(axis=(1, 2)) / (masks * (masks - 1))
    information = entr(probabilities.mean(axis=1)).sum(1) - entr(probabilities).sum(2).mean(1)
    return np.stack([differing, information.clip(0), values.std(axis=1, ddof=1)])


def _frames(plays: Sequence[Play]) -> Array:
    return np.concatenate([play.games.frames for play in plays])
