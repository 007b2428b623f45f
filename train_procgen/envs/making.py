"""From settings to games, Procgen's or Gymnasium's."""

from contextlib import closing

from train_procgen.config.environment import EnvConfig
from train_procgen.config.importing import make_findable
from train_procgen.config.network import Spaces
from train_procgen.envs.games import OwnGames
from train_procgen.envs.procgen import make_games


def open_games(
    config: EnvConfig, count: int, seed: int, *, threads: int = 1, render: bool = False
) -> OwnGames:
    if config.is_procgen:
        return make_games(config, count, seed, threads=threads, render=render)
    from train_procgen.envs.gymnasium import RegisteredGames  # slow to load, and rarely needed

    make_findable({"env_name": config.env_name})
    return RegisteredGames(config, count, seed, render=render)


def spaces_of_game(config: EnvConfig, *, filmed: bool = False) -> Spaces:
    """Refuses a Gymnasium environment that cannot be made or, if it is to be, `filmed`."""
    if config.is_procgen:
        return Spaces()
    with closing(open_games(config, 1, 0, render=filmed)) as games:
        if filmed:
            games.picture()
        return games.spaces
