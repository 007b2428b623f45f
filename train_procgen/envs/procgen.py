"""Makes Procgen games from checked settings, and reads the settings back from a user's games."""

from contextlib import closing
from typing import Any

from train_procgen.config.environment import EnvConfig
from train_procgen.config.games import GAMES
from train_procgen.envs.adapters import Gym3Games
from train_procgen.errors import RunError
from train_procgen.parallel.quiet import quietly

_MODES_BY_NUMBER = {0: "easy", 1: "hard", 2: "extreme", 10: "memory"}


def make_games(
    config: EnvConfig, count: int, seed: int, *, threads: int = 1, render: bool = False
) -> Gym3Games:
    """`count` games. With `render`, each step also draws a 512 x 512 picture, ten times slower."""
    options = EnvConfig.pick(vars(config)).as_dict()
    if config.distribution_mode == "exploration":  # Procgen refuses them even when they are 0
        del options["num_levels"], options["start_level"]
    try:
        env = _import_procgen().ProcgenGym3Env(
            num=count,
            rand_seed=seed,
            num_threads=threads if threads > 1 else 0,  # 0 steps in the caller's thread
            render_mode="rgb_array" if render else None,
            **options,
        )
    except OSError as error:
        raise RunError(
            f"Procgen's library did not load: {error}. On Debian and Ubuntu, run: "
            "sudo apt-get install libgl1 libglib2.0-0"
        ) from error
    return Gym3Games(env, can_save=not config.use_generated_assets)


def put_on_level(games: Gym3Games, slot: int, level: EnvConfig) -> None:
    """Restart one of `games` on the one level of `level`. This overwrites its reward and info."""
    with closing(make_games(level, 1, 0)) as source:
        [state] = source.env.get_state()
    games.env.call_c_func("set_state", slot, state, len(state))
    games.frames[slot] = source.frames[0]


def settings_of(env: Any) -> dict[str, Any]:
    """The game options of a Procgen environment that a user made; empty for anything else."""
    while not hasattr(env, "options") and hasattr(env, "env"):
        env = env.env
    options = getattr(env, "options", {})
    if str(options.get("env_name")).split(",")[0] not in GAMES:
        return {}
    mode = _MODES_BY_NUMBER[options["distribution_mode"]]
    return EnvConfig.pick(options | {"distribution_mode": mode}).as_dict()


def _import_procgen() -> Any:
    try:
        with quietly():
            import procgen
    except ModuleNotFoundError as error:
        raise RunError(
            f"Procgen is not installed ({error}). It has no wheel for this platform: build it "
            "from source, as github.com/openai/procgen describes"
        ) from error
    return procgen
