"""Scores a stored agent with dropout off, on and averaged over masks, on the same episodes."""

import logging
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from scipy.special import entr, logsumexp

from train_procgen.arrays import Array
from train_procgen.core.policy import Policy
from train_procgen.errors import UsageError
from train_procgen.evaluation.actors import Actor
from train_procgen.evaluation.episodes import Episode, RunningEpisode
from train_procgen.evaluation.evaluator import Evaluator
from train_procgen.evaluation.levels import plan_episodes
from train_procgen.evaluation.scores import paired_difference, score
from train_procgen.evaluation.targets import Source, Target
from train_procgen.methods.base import Addon
from train_procgen.networks.distributions import log_softmax
from train_procgen.networks.dropout import draw_keys
from train_procgen.settings.evaluation import AgentConfig, DropoutConfig
from train_procgen.settings.games import LEVEL_LIMIT
from train_procgen.settings.level_history import seen_ranges
from train_procgen.settings.network import CONVOLUTIONAL
from train_procgen.storage.files import replacing
from train_procgen.storage.outputs import write_json

log = logging.getLogger(__name__)
Results = list[dict[str, Any]]
_RATE = 0.1  # for a checkpoint that was trained without dropout
_LEVELS = {"start_level": 2000, "num_levels": 100}  # as the best-known fork of the original plays


DISAGREEMENTS = ("action_disagreement", "mutual_information", "value_std")


class MCDropoutActor(Actor):
    """Averages the action probabilities of `samples` fresh dropout masks at every step.

    `sums` adds up the DISAGREEMENTS over the `steps` that it has taken. They are the share of
    pairs of masks whose most likely actions differ, the entropy of the mean policy minus the masks'
    mean entropy, and the standard deviation of the value.
    """

    def __init__(
        self,
        policy: Policy,
        config: AgentConfig,
        addons: Sequence[Addon],
        rate: float,
        samples: int,
    ) -> None:
        super().__init__(policy, config, addons)
        if samples > 4:
            self.batch_size = max(1, 4 * self.batch_size // samples)
        self._rate, self._passes = rate, samples
        self.sums, self.steps = np.zeros(len(DISAGREEMENTS)), 0

    def _estimates(self, running: Sequence[RunningEpisode]) -> tuple[Array, Array]:
        keys = [draw_keys(each.mask_rng, self._passes, self._rate) for each in running]
        logits, values = self._run_network(running, np.concatenate(keys))
        logps = log_softmax(logits)
        if self._passes > 1:
            self.sums += disagreements(np.exp(logps), values).sum(axis=1)
            self.steps += len(running)
        return logsumexp(logps, axis=1), values.mean(axis=1)


def disagreements(probabilities: Array, values: Array) -> Array:
    """The DISAGREEMENTS as [3, step], from [step, mask, action] and [step, mask]."""
    masks, choices = values.shape[1], probabilities.argmax(axis=2)
    differing = (choices[:, :, None] != choices[:, None]).sum(axis=(1, 2)) / (masks * (masks - 1))
    information = entr(probabilities.mean(axis=1)).sum(1) - entr(probabilities).sum(2).mean(1)
    return np.stack([differing, information.clip(0), values.std(axis=1, ddof=1)])


def compare_dropout(
    evaluator: Evaluator, sources: Sequence[Source], show: Callable[[Results], None]
) -> None:
    """Write the files that the options ask for, and `show` each checkpoint's results."""
    config = DropoutConfig.pick(evaluator.given)
    targets = evaluator.open(sources, {"json": config.json, "plot": config.plot}, _LEVELS)
    for target in targets:
        network = target.network
        if network.trunk not in CONVOLUTIONAL or network.continuous:
            raise UsageError(
                f"dropout needs IMPALA's blocks and discrete actions, and {target.run} has a "
                f"{network.trunk} network for {network.spaces}"
            )
    comparisons = [_compare(evaluator, *loaded, config) for loaded in evaluator.each(targets)]
    if not evaluator.world.is_root:
        return
    try:  # the files come first, and the tables are shown even if one cannot be written
        if config.json:
            everything = [entry for results in comparisons for entry in results]
            write_json(Path(config.json), {"results": everything, "method": evaluator.method()})
        if config.plot:
            from train_procgen.evaluation.dropout_plot import plot_dropout  # slow to load

            with replacing(Path(config.plot)) as scratch:
                plot_dropout(comparisons, scratch, config.plot.rpartition(".")[2].lower())
    finally:
        for results in comparisons:
            show(results)


def _compare(
    evaluator: Evaluator, target: Target, policy: Policy, config: DropoutConfig
) -> Results:
    """Every row plays the same levels with the same random numbers for its actions."""
    levels = target.level_sets[0]
    played, seen = levels.env.levels, seen_ranges(target.trained_on, levels.env)
    overlaps = [r for r in seen if r.start < played.stop and played.start < r.stop]
    if any(len(each) < LEVEL_LIMIT for each in overlaps) and evaluator.world.is_root:
        log.warning(f"{target.run} was trained on some of these levels")
    tasks = plan_episodes(levels, config.episodes, evaluator.config.seed)
    how = policy, evaluator.config, evaluator.addons(target)
    rows: list[tuple[str, float, int, Actor]] = [("off", 0.0, 0, Actor(*how))]
    for rate in dict.fromkeys(config.rates or [target.settings.get("dropout") or _RATE]):
        for name, samples in (("on", 1), ("averaged", config.samples)):
            rows.append((name, rate, samples, MCDropoutActor(*how, rate, samples)))

    results: Results = []
    off: list[Episode] = []
    for name, rate, samples, actor in rows:
        episodes = evaluator.play(f"dropout {name}, rate {rate:g}", tasks, actor)
        tallies = (
            evaluator.world.gather((actor.sums, actor.steps))
            if isinstance(actor, MCDropoutActor)
            else []
        )
        if not evaluator.world.is_root:
            continue
        entry = target.identify(levels) | {"dropout": name, "rate": rate, "samples": samples}
        entry |= vars(score(episodes, levels.env))
        if name == "off":
            off = episodes
        else:
            entry["difference"] = paired_difference(episodes, off)._asdict()
        if steps := sum(steps for _, steps in tallies):
            means = np.sum([sums for sums, _ in tallies], axis=0) / steps
            entry |= dict(zip(DISAGREEMENTS, map(float, means), strict=True))
        results.append(entry)
    return results
