"""Prioritized Level Replay (Jiang, Grefenstette and Rocktäschel, arXiv 2010.03934).

Two tables of [game, level] drive it. "scores" has each level's latest score, or nan. "started"
has the number of each level's latest episode, or NEVER.
"""

from itertools import chain, zip_longest

import numpy as np

from train_procgen.arrays import Array, Batch, Metrics
from train_procgen.envs.vec_env import EnvWrapper, VecEnv
from train_procgen.methods.base import Addon
from train_procgen.settings.training import TrainConfig

NEVER = -1


class LevelReplay(Addon):
    """Scores each episode by its mean absolute advantage, over as many rollouts as it lasts.

    During a rollout, each learner chooses levels from its own copy of the tables. After it, all
    learners' episodes are applied in one order, so that all hold the same tables again.
    """

    _key = "levels"
    needs = ("level_seeds",)

    def setup(self) -> None:
        shape, envs = (len(self.config.games), self.config.num_levels), self.config.num_envs
        self.state = {"scores": np.full(shape, np.nan), "started": np.full(shape, NEVER)}
        self.env_state = {"sums": np.zeros(envs), "lengths": np.zeros(envs, np.int64)}

    def wrap_env(self, env: VecEnv, rng: np.random.Generator) -> VecEnv:
        # After a resume that restarts the episodes, a level without a score must be played again.
        started = np.where(np.isnan(self.state["scores"]), NEVER, self.state["started"])
        learners = self._services.worker.group.peers.size
        self._env = ChosenLevels(env, rng, self.config, self.learner_rank, learners)
        self._env.set_tables(self.state["scores"], started)
        for index in range(env.num_envs):
            self._env.start_episode(index)
        return self._env

    def after_update(self, rollout: Batch) -> Metrics:
        own = self._env.state
        everyone = self.gather((own["starts"], self._score_episodes(rollout)))
        starts, scored = zip(*everyone, strict=True)
        scores, started = own["scores"].copy(), own["started"].copy()
        for game, level in filter(None, chain(*zip_longest(*starts))):
            started[game, level] = started[game].max() + 1
        for game, level, score in filter(None, chain(*zip_longest(*scored))):
            scores[game, level] = score
        self.state.update(scores=scores, started=started)
        self._env.set_tables(scores, started)
        known = scores[np.isfinite(scores)]
        mean = float(known.mean()) if len(known) else np.nan
        return {"plr/scored_levels": len(known), "plr/mean_score": mean}

    def _score_episodes(self, rollout: Batch) -> list[tuple[int, int, float]]:
        """The game, level and score of each episode that the rollout ended."""
        sums, lengths, scored = self.env_state["sums"], self.env_state["lengths"], []
        levels, games = rollout["level_seeds"] - self.config.start_level, len(self.config.games)
        for t, dones in enumerate(rollout["dones"].T):
            sums += np.abs(rollout["advantages"][:, t])
            lengths += 1
            for index in np.flatnonzero(dones).tolist():
                scored.append((index % games, int(levels[index, t]), sums[index] / lengths[index]))
            sums[dones], lengths[dones] = 0, 0
        return scored


class ChosenLevels(EnvWrapper):
    """Starts each episode on a level that it draws from the tables.

    Its state has the tables as of the rollout's start, and the episodes that it has started since.
    """

    def __init__(
        self, env: VecEnv, rng: np.random.Generator, config: TrainConfig, rank: int, learners: int
    ) -> None:
        super().__init__(env, rng)
        self._config, self._rank, self._learners = config, rank, learners
        self._ranked: Array | None = None  # the scores that `_by_rank` was computed from

    def set_tables(self, scores: Array, started: Array) -> None:
        self.state = {"scores": scores, "started": started, "starts": []}

    def step(self, actions: Array) -> tuple[Array, Array]:
        rewards, dones = self.env.step(actions)
        for index in np.flatnonzero(dones).tolist():
            self.start_episode(index)
        return rewards, dones

    def start_episode(self, index: int) -> None:
        config, game = self._config, index % len(self._config.games)  # the games take turns
        level = self._choose(game)
        self.state["starts"].append((game, level))
        self.env.set_level(index, config.start_level + level)

    def _choose(self, game: int) -> int:
        scores, started = self.state["scores"], self.state["started"][game].copy()
        since = [level for its_game, level in self.state["starts"] if its_game == game]
        started[since] = started.max() + 1 + np.arange(len(since))
        unplayed = np.flatnonzero(started == NEVER)
        if len(unplayed):  # each learner has a share, so that no two begin with the same levels
            share = unplayed[unplayed % self._learners == self._rank]
            return int(self.rng.choice(share if len(share) else unplayed))
        if self._ranked is not scores:
            self._ranked = scores
            self._by_rank = [by_rank(row, self._config.plr_temperature) for row in scores]
        weight = self._config.plr_staleness
        chances = (1 - weight) * self._by_rank[game] + weight * by_staleness(scores[game], started)
        return int(self.rng.choice(len(chances), p=chances))


def by_rank(scores: Array, temperature: float) -> Array:
    """Probabilities in proportion to rank^(-1 / temperature). The highest score has rank 1."""
    ranks = np.argsort(np.argsort(-scores, kind="stable")) + 1  # nan sorts last
    return _probabilities(ranks ** (-1 / temperature) * np.isfinite(scores))


def by_staleness(scores: Array, started: Array) -> Array:
    """Probabilities in proportion to the episodes that have started since a level's last one."""
    return _probabilities((started.max() + 1 - started) * np.isfinite(scores))


def _probabilities(weights: Array) -> Array:
    """Until the first scores are in, all weights are 0, and all levels are equally likely."""
    weights = weights if weights.any() else np.ones(len(weights))
    probabilities: Array = weights / weights.sum()
    return probabilities
