"""Prioritized Level Replay (Jiang, Grefenstette and Rocktäschel, arXiv 2010.03934)."""

from collections.abc import Mapping
from copy import deepcopy
from dataclasses import replace
from itertools import chain, zip_longest
from typing import Any

import numpy as np

from train_procgen.arrays import Array, State
from train_procgen.config.network import Spaces
from train_procgen.config.seeds import random_stream
from train_procgen.config.training import TrainConfig
from train_procgen.envs.adapters import Gym3Games
from train_procgen.envs.games import Games
from train_procgen.envs.procgen import put_on_level
from train_procgen.errors import UsageError
from train_procgen.parallel.ranks import Ranks
from train_procgen.parallel.team import Team

_NEVER = -1


class LevelTable:
    """One game's levels: their latest scores, and the number of each one's latest episode."""

    def __init__(self, levels: int) -> None:
        self.scores = np.full(levels, np.nan)
        self.started = np.full(levels, _NEVER)

    def start(self, level: int) -> None:
        self.started[level] = self.started.max() + 1

    def by_rank(self, temperature: float) -> Array:
        """In proportion to rank^(-1 / temperature), where the highest score has rank 1."""
        ranks = np.argsort(np.argsort(-self.scores, kind="stable")) + 1  # nan sorts last
        return _shares(ranks ** (-1 / temperature) * np.isfinite(self.scores))

    def by_staleness(self) -> Array:
        """In proportion to the episodes that have started since the level's last one."""
        return _shares((self.started.max() + 1 - self.started) * np.isfinite(self.scores))


def _shares(weights: Array) -> Array:
    """Until the first scores are in, all levels are alike."""
    weights = weights if weights.any() else np.ones(len(weights))
    shares: Array = weights / weights.sum()
    return shares


class LevelReplay:
    """Procgen games that start each episode on a level of this class's choice.

    During a rollout a learner chooses from its own copy of the tables. `score` then applies all
    learners' episodes in one order, so that all hold the same tables again.
    """

    def __init__(
        self, games: Gym3Games, config: TrainConfig, learners: Ranks, rng: np.random.Generator
    ) -> None:
        self.cut_short: Mapping[int, Array] = {}
        self._games, self._config, self._learners, self._rng = games, config, learners, rng
        self.tables = [LevelTable(config.num_levels) for _ in config.games]
        self._begin()

    @property
    def frames(self) -> Array:
        return self._games.frames

    @property
    def spaces(self) -> Spaces:
        return self._games.spaces

    def step(self, actions: Array) -> tuple[Array, Array]:
        rewards, ended = self._games.step(actions)  # first, as choosing a level overwrites them
        self._history.append((self.levels.copy(), ended))
        for slot in np.flatnonzero(ended).tolist():
            self._start(slot)
        return rewards, ended

    def score(self, advantages: Array) -> dict[str, float]:
        """Collective: score the episodes that a rollout ended, from its advantages as [game, step].

        An episode's score is its mean absolute advantage, over as many rollouts as it lasted.
        """
        scored = []
        for step, (levels, ended) in zip(np.abs(advantages).T, self._history, strict=True):
            self._sums += step
            self._lengths += 1
            for slot in np.flatnonzero(ended).tolist():
                scored.append((slot, int(levels[slot]), self._sums[slot] / self._lengths[slot]))
            self._sums[ended], self._lengths[ended] = 0, 0
        starts, scores = zip(*self._learners.exchange((self._starts, scored)), strict=True)
        for slot, level in filter(None, chain(*zip_longest(*starts))):
            self.tables[slot % len(self.tables)].start(level)
        for slot, level, score in filter(None, chain(*zip_longest(*scores))):
            self.tables[slot % len(self.tables)].scores[level] = score
        self._prepare_rollout()
        known = np.concatenate([table.scores[np.isfinite(table.scores)] for table in self.tables])
        mean = float(known.mean()) if len(known) else np.nan
        return {"plr/scored_levels": len(known), "plr/mean_score": mean}

    def _begin(self) -> None:
        self._prepare_rollout()
        self.levels, self._lengths = np.zeros((2, len(self.frames)), np.int64)  # from start_level
        self._sums = np.zeros(len(self.frames))
        for slot in range(len(self.frames)):
            self._start(slot)

    def _prepare_rollout(self) -> None:
        self._own = deepcopy(self.tables)
        self._by_rank = [table.by_rank(self._config.plr_temperature) for table in self.tables]
        self._starts: list[tuple[int, int]] = []
        self._history: list[tuple[Array, Array]] = []

    def _start(self, slot: int) -> None:
        game = slot % len(self.tables)  # Procgen deals its slots to the games in turn
        self.levels[slot] = level = self._choose(game)
        self._own[game].start(level)
        self._starts.append((slot, level))
        config = self._config.on_levels(self._config.start_level + level, 1)
        put_on_level(self._games, slot, replace(config, env_name=self._config.games[game]))

    def _choose(self, game: int) -> int:
        table, staleness = self._own[game], self._config.plr_staleness
        unplayed = np.flatnonzero(table.started == _NEVER)
        if len(unplayed):  # each learner has a share, so that no two begin with the same levels
            share = unplayed[unplayed % self._learners.size == self._learners.rank]
            return int(self._rng.choice(share if len(share) else unplayed))
        chances = (1 - staleness) * self._by_rank[game] + staleness * table.by_staleness()
        return int(self._rng.choice(len(chances), p=chances))

    def export_state(self) -> Any:
        return self._games.export_state()

    def restore_state(self, state: Any) -> None:
        self._games.restore_state(state)

    def export_choices(self) -> State:
        """All but the games. Only the first learner gives the tables, as all hold the same."""
        tables = [vars(table) for table in self.tables] if self._learners.is_root else None
        slots = {"levels": self.levels, "sums": self._sums, "lengths": self._lengths}
        return deepcopy(slots | {"tables": tables, "rng": self._rng.bit_generator.state})

    def restore_choices(self, state: State, *, mid_episode: bool) -> None:
        """Collective. Unless `mid_episode`, the scores carry over and the episodes start anew."""
        for table, stored in zip(
            self.tables, self._learners.broadcast(state["tables"]), strict=True
        ):
            table.scores, table.started = stored["scores"].copy(), stored["started"].copy()
            if not mid_episode:  # the episodes that were to score these are gone
                table.started[np.isnan(table.scores)] = _NEVER
        if not mid_episode:
            self._begin()
            return
        self._prepare_rollout()
        self._rng.bit_generator.state = state["rng"]
        self.levels, self._sums = state["levels"].copy(), state["sums"].copy()
        self._lengths = state["lengths"].copy()


def with_curriculum(games: Games, config: TrainConfig, team: Team, done: int = 0) -> Games:
    """The games that this rank trains on, after `done` updates."""
    if config.curriculum != "plr" or not team.is_learner:
        return games
    if not (isinstance(games, Gym3Games) and hasattr(games.env, "call_c_func")):
        raise UsageError("curriculum plr needs a bare ProcgenEnv or ProcgenGym3Env")
    return LevelReplay(
        games, config, team.peers, random_stream(config.seed, "levels", *team.seat, done)
    )
