"""The ways in which an agent can choose its actions: without dropout, or with masks."""

from collections.abc import Sequence

import numpy as np
from scipy.special import entr, logsumexp

from train_procgen.arrays import Array
from train_procgen.envs.stacking import first_stack, next_stack
from train_procgen.evaluation.episodes import Play
from train_procgen.networks.actions import log_probabilities
from train_procgen.networks.dropout import draw_keys
from train_procgen.ppo2.agent import Agent

DISAGREEMENTS = ("action_disagreement", "mutual_information", "value_std")


class Plain:
    """Dropout is off."""

    def __init__(self, agent: Agent, *, deterministic: bool = False) -> None:
        self.batch = 256 if agent.compute.xla else 64 * agent.compute.threads
        self._agent, self._deterministic = agent, deterministic

    def look(self, plays: Sequence[Play]) -> tuple[Array, Array]:
        """The logits and the value of each play's frame. It is to be called once per step."""
        logits, values = self._passes(plays, 1, None)
        return logits[:, 0], values[:, 0]

    def choose(self, plays: Sequence[Play], logits: Array) -> Array:
        distribution = self._agent.policy.distribution
        if self._deterministic:
            return distribution.likeliest(logits)
        rows = zip(logits[:, None], plays, strict=True)
        return np.concatenate([distribution.draw(row, play.action_rng)[0] for row, play in rows])

    def __call__(self, plays: Sequence[Play]) -> Array:
        return self.choose(plays, self.look(plays)[0])

    def _passes(self, plays: Sequence[Play], each: int, keys: Array | None) -> tuple[Array, Array]:
        """As [play, pass, ...]. Each of a play's passes has an LSTM state of its own."""
        agent, spec = self._agent, self._agent.policy.spec
        for play in plays:
            if play.stack is None:
                play.stack = first_stack(play.games.frames, spec.frame_stack)
                play.states = agent.first_states(each)
            else:
                play.stack = next_stack(play.stack, play.games.frames)
        frames = agent.policy.scale(np.concatenate([play.stack for play in plays]))
        states = np.concatenate([play.states for play in plays]) if spec.lstm else None
        logits, values, states = agent.look(frames.repeat(each, axis=0), keys, states)
        if states is not None:
            for play, own in zip(plays, np.split(states, len(plays)), strict=True):
                play.states = own
        return logits.reshape(len(plays), each, -1), values.reshape(len(plays), each)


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
        logits, values = self._passes(plays, self._samples, keys)
        logps = log_probabilities(logits)
        if self._samples > 1:
            self.sums += disagreements(np.exp(logps), values).sum(axis=1)
            self.steps += len(plays)
        return logsumexp(logps, axis=1), values.mean(axis=1)


def disagreements(probabilities: Array, values: Array) -> Array:
    """DISAGREEMENTS as [3, frame], from [frame, mask, action] and [frame, mask]."""
    masks, choices = values.shape[1], probabilities.argmax(axis=2)
    differing = (choices[:, :, None] != choices[:, None]).sum(axis=(1, 2)) / (masks * (masks - 1))
    information = entr(probabilities.mean(axis=1)).sum(1) - entr(probabilities).sum(2).mean(1)
    return np.stack([differing, information.clip(0), values.std(axis=1, ddof=1)])
