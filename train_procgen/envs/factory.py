"""Makes a `VecEnv` from settings, or from an environment that a user made.

Gymnasium is imported only where it is needed, as it is slow to load.
"""

from contextlib import closing
from typing import Any

from train_procgen.config.environment import EnvConfig
from train_procgen.config.network import Spaces
from train_procgen.config.user_code import make_findable
from train_procgen.envs.procgen import BaselinesEnv, Gym3Env, describe_spaces, make_procgen
from train_procgen.envs.vec_env import VecEnv
from train_procgen.errors import UsageError


def make_env(
    config: EnvConfig, num_envs: int, seed: int, *, threads: int = 1, render: bool = False
) -> VecEnv:
    if config.is_procgen:
        return make_procgen(config, num_envs, seed, threads=threads, render=render)
    from train_procgen.envs.gymnasium import RegisteredEnv

    make_findable("env_name", config.env_name)
    return RegisteredEnv(config, num_envs, seed, render=render)


def spaces_of(config: EnvConfig, *, render: bool = False) -> Spaces:
    """The environment's spaces. One that cannot be made or, if asked, rendered is refused."""
    if config.is_procgen:
        return Spaces()
    with closing(make_env(config, 1, 0, render=render)) as env:
        if render:
            env.render()
        return env.spaces


def adapt(env: Any, seed: int | None = None, argument: str = "env") -> VecEnv:
    """Adapt a user's environment. `seed` is for Gymnasium's resets."""
    if type(env).__name__ == "ToBaselinesVecEnv":  # a bare ProcgenEnv, whose reset does nothing
        env = env.env
    if hasattr(env, "observe") and hasattr(env, "act"):
        return Gym3Env(env)
    if _is_from_gymnasium(env) and hasattr(env, "single_action_space"):
        from train_procgen.envs.gymnasium import GymnasiumEnv

        return GymnasiumEnv(env, seed)
    if hasattr(env, "num_envs") and hasattr(env, "step"):
        return BaselinesEnv(env)
    raise UsageError(
        f"{argument} must be a ProcgenEnv, a ProcgenGym3Env or a Gymnasium vector environment, not "
        f"{type(env).__name__}"
    )


def adapt_spaces(ob_space: Any, ac_space: Any) -> Spaces:
    """Describe a user's spaces, whether they are Gymnasium's, gym's or gym3's."""
    if _is_from_gymnasium(ob_space) and _is_from_gymnasium(ac_space):
        from train_procgen.envs import gymnasium

        return gymnasium.describe_spaces(ob_space, ac_space)
    return describe_spaces(ob_space, ac_space)


def _is_from_gymnasium(thing: Any) -> bool:
    return any(kind.__module__.startswith("gymnasium.") for kind in type(thing).__mro__)
