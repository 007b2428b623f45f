"""Steps many single episodes of Procgen as one batch, on several threads.

Each episode is a `PooledGame`, which behaves like a separate environment. The game's state is
loaded into a slot of the batch, and moved to another slot when the batch grows or shrinks.
"""

from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property

import numpy as np

from train_procgen.arrays import Array
from train_procgen.envs.procgen import Gym3Env, first_state, make_procgen
from train_procgen.envs.vec_env import VecEnv
from train_procgen.settings.environment import EnvConfig
from train_procgen.settings.network import Spaces


class PooledGame(VecEnv):
    """One game on the single level that `config` describes. `ProcgenPool.step` advances it."""

    def __init__(self, config: EnvConfig) -> None:
        self.config, self._level = config, config.levels.start
        self.state, frame = first_state(config)
        self.obs, self.spaces = frame[None].copy(), Spaces()
        self._step: _Step | None = None
        self._slot = 0

    def take(self, step: "_Step", slot: int) -> None:
        self._step, self._slot = step, slot

    def step(self, actions: Array) -> tuple[Array, Array]:
        """Return the reward and done of the step that the pool has already taken."""
        assert self._step is not None
        own = slice(self._slot, self._slot + 1)
        self.obs = self._step.obs[own]
        return self._step.rewards[own], self._step.dones[own]

    def level_seeds(self) -> Array:
        return np.array([self._level], np.int32)

    def won(self) -> bool | None:
        assert self._step is not None
        return bool(self._step.infos[self._slot]["prev_level_complete"])

    @staticmethod
    def can_play(config: EnvConfig) -> bool:
        """Whether the pool can play these games.

        Procgen cannot copy the state of a game with generated assets, and with sequential levels
        an episode does not stay on one level.
        """
        return config.is_procgen and not (
            config.use_generated_assets or config.use_sequential_levels
        )


class _Step:
    def __init__(self, env: Gym3Env, actions: Array) -> None:
        self.rewards, self.dones = env.step(actions)
        self.obs, self._env = env.obs, env

    @cached_property
    def infos(self) -> list[dict[str, int]]:
        return list(self._env.env.get_info())


class ProcgenPool:
    """Keeps one batch for each `env_name`, because a slot cannot change to another game."""

    def __init__(self, threads: int) -> None:
        self._threads = threads
        self._batches: dict[str, tuple[Gym3Env, dict[PooledGame, int]]] = {}

    def step(self, games: Sequence[PooledGame], actions: Array) -> None:
        """Step all `games`. A game that is left out counts as finished, and loses its slot."""
        by_title = defaultdict(list)
        for index, game in enumerate(games):
            by_title[game.config.env_name].append(index)
        for title, indices in by_title.items():
            env, slots = self._batches[title] = self._seat([games[index] for index in indices])
            batch = np.zeros(env.num_envs, np.int32)
            batch[list(slots.values())] = actions[indices]
            step = _Step(env, batch)
            for game, slot in slots.items():
                game.take(step, slot)

    def close(self) -> None:
        while self._batches:
            self._batches.popitem()[1][0].close()

    def _seat(self, games: list[PooledGame]) -> tuple[Gym3Env, dict[PooledGame, int]]:
        """Give each game a slot, in a batch that is more than half full."""
        config, count = games[0].config, len(games)
        env, before = self._batches.get(config.env_name, (None, {}))
        slots = {game: before[game] for game in games if game in before}
        if env is None or not env.num_envs / 2 < count <= env.num_envs:
            if env is not None:
                states = env.env.get_state()
                for game, slot in slots.items():
                    game.state = states[slot]
                count += count // 4 if count > env.num_envs else 0  # spare slots, to grow rarely
                env.close()
            env, slots = make_procgen(config, count, 0, threads=self._threads), {}
        free = iter(set(range(env.num_envs)) - set(slots.values()))
        for game in (game for game in games if game not in slots):
            slots[game] = next(free)
            env.env.call_c_func("set_state", slots[game], game.state, len(game.state))
        return env, {game: slots[game] for game in games}
