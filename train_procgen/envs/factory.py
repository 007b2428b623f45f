"""Makes a `VecEnv` from settings, or from an environment that a user made.

Gymnasium is imported only where it is needed, because it is slow to load.
"""

from contextlib import closing
from typing import Any

from train_procgen.envs.procgen import BaselinesEnv, Gym3Env, describe_spaces, make_procgen
from train_procgen.envs.procgen_builds import is_ported, with_gym3_interface
from train_procgen.envs.vec_env import VecEnv
from train_procgen.errors import UsageError
from train_procgen.settings.environment import EnvConfig
from train_procgen.settings.network import Spaces
from train_procgen.settings.user_code import make_findable

# Wrappers that `describe_origin` leaves out: they have no effect on the agent, or the environment's
# options already describe their effect.
_PLUMBING = (
    *("ToBaselinesVecEnv", "SyncVectorEnv", "OrderEnforcing", "PassiveEnvChecker", "TimeLimit"),
)
_NO_OPTIONS = ("num_envs=", "vectorization_mode=", "render_mode=")


def make_env(
    config: EnvConfig, num_envs: int, seed: int, *, threads: int = 1, render: bool = False
) -> VecEnv:
    if config.is_procgen:
        return make_procgen(config, num_envs, seed, threads=threads, render=render)
    from train_procgen.envs.gymnasium import RegisteredEnv

    make_findable("env_name", config.env_name)
    return RegisteredEnv(config, num_envs, seed, render=render)


def spaces_of(config: EnvConfig, *, render: bool = False) -> Spaces:
    """Return the environment's spaces. Refuse it if it cannot be made, or fails to `render`."""
    if config.is_procgen:
        return Spaces()
    with closing(make_env(config, 1, 0, render=render)) as env:
        if render:
            env.render()
        return env.spaces


def adapt(env: Any, seed: int | None = None, argument: str = "env") -> VecEnv:
    """Wrap a user's environment as a `VecEnv`. `seed` seeds a Gymnasium environment's resets."""
    env = with_gym3_interface(env)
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


def describe_origin(env: Any) -> dict[str, Any]:
    """Describe a user's environment, options and wrappers, to tell experiments apart."""
    layers: list[Any] = []
    while env is not None and len(layers) < 100:
        layers.append(env)
        own = getattr(env, "__dict__", {})  # `getattr` would be forwarded to the inner environment
        env = own.get("env") or own.get("venv") or next(iter(own.get("envs") or ()), None)
    *wrappers, core = (type(layer).__name__ for layer in layers)
    specs = [layer.spec for layer in layers if hasattr(getattr(layer, "spec", None), "kwargs")]
    options = {"max_episode_steps": specs[0].max_episode_steps, **specs[0].kwargs} if specs else {}
    options = {} if is_ported(layers[-1]) else options  # the run's own settings have those
    plain = [f"{k}={v}" for k, v in sorted(options.items()) if isinstance(v, int | float | str)]
    found = {
        "env": specs[0].id if specs else core,
        "env_options": " ".join(word for word in plain if not word.startswith(_NO_OPTIONS)),
        "wrappers": " ".join(name for name in wrappers if name not in _PLUMBING),
    }
    return {name: value for name, value in found.items() if value}


def adapt_spaces(ob_space: Any, ac_space: Any) -> Spaces:
    """Describe a user's spaces, whether they are Gymnasium's, gym's or gym3's."""
    if _is_from_gymnasium(ob_space) and _is_from_gymnasium(ac_space):
        from train_procgen.envs import gymnasium

        return gymnasium.describe_spaces(ob_space, ac_space)
    return describe_spaces(ob_space, ac_space)


def _is_from_gymnasium(thing: Any) -> bool:
    return any(kind.__module__.startswith("gymnasium.") for kind in type(thing).__mro__)
