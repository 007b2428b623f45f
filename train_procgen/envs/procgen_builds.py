"""Opens Procgen's C++ library from whichever package is installed, with gym3's interface.

Up to Python 3.12 the package is `procgen`, OpenAI's or a rebuild of it. From 3.13 on it is
`procgen_gym`, which has the same games behind Gymnasium's interface.
"""

import ctypes
import io
import sys
from contextlib import redirect_stderr
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

from train_procgen.arrays import Array
from train_procgen.errors import RunError
from train_procgen.settings.environment import EnvConfig
from train_procgen.settings.games import ACTION_NAMES
from train_procgen.silence import quietly

MODE_NUMBERS = {"easy": 0, "hard": 1, "extreme": 2, "memory": 10}  # as in Procgen's game.h
_LARGEST_STATE = 2**20


def open_games(config: EnvConfig, count: int, seed: int, threads: int, render: bool) -> Any:
    """Return a ProcgenGym3Env or its like. With 0 `threads`, it steps in the caller's thread."""
    if config.distribution_mode == "exploration":
        config = config.on_levels(config.levels.start, 1)
    options = EnvConfig.pick(vars(config)).as_dict() | {"rand_seed": seed, "num_threads": threads}
    is_original = sys.version_info < (3, 13) and find_spec("procgen")
    if not (is_original or find_spec("procgen_gym")):
        raise RunError(
            "Procgen is not installed, as it has no build for this platform. Use Linux on x86-64, "
            "such as Colab or WSL2. Gymnasium's environments, such as CartPole-v1, need no Procgen"
        )
    try:
        if not is_original:
            return PortedGames.make(count, options, render)
        with quietly(), redirect_stderr(io.StringIO()):  # gym prints a notice as it loads
            import procgen
        env = procgen.ProcgenGym3Env(count, render_mode="rgb_array" if render else None, **options)
    except OSError as error:
        raise RunError(
            f"Procgen's library did not load: {error}. On Debian and Ubuntu, run: "
            "sudo apt-get install libgl1 libglib2.0-0"
        ) from error
    return env


def with_gym3_interface(env: Any) -> Any:
    """Return `env`, unless it is one of Procgen's own classes that have another interface."""
    if type(env).__name__ == "ToBaselinesVecEnv":  # a bare ProcgenEnv, whose reset does nothing
        return env.env
    return PortedGames(env._clib) if is_ported(env) else env


def is_ported(env: Any) -> bool:
    """Whether `env` is `procgen_gym`'s ProcgenVecEnv.

    That class says that it resets on the next step, but like all of Procgen it resets in the same.
    """
    return (type(env).__module__, type(env).__name__) == ("procgen_gym.env", "ProcgenVecEnv")


class PortedGames:
    """The part of ProcgenGym3Env's interface that we use, on `procgen_gym`'s loader of the library.

    That package's own ProcgenVecEnv refuses several games at once and forgets its options. The
    loader is not a documented interface, so pyproject.toml pins the package's version.
    """

    def __init__(self, library: Any) -> None:
        self._library = library
        self.num, self.call_c_func, self.close = library.num, library.call_c_func, library.close

    @classmethod
    def make(cls, count: int, options: dict[str, Any], render: bool) -> "PortedGames":
        import procgen_gym.libenv

        data = Path(procgen_gym.__file__).with_name("data")
        options = options | {
            "distribution_mode": MODE_NUMBERS[options["distribution_mode"]],
            "num_actions": len(ACTION_NAMES),
            "render_human": render,
            "resource_root": f"{data}/assets/",
        }
        return cls(procgen_gym.libenv.CLibenv(data / "prebuilt", count, options))

    @property
    def options(self) -> dict[str, Any]:
        """The options as they were passed to the library, which the loader keeps."""
        *arrays, items = self._library._keepalive
        values = {item.name.decode(): array for item, array in zip(items, arrays, strict=True)}
        options = {n: bool(v[0]) if v.dtype == np.uint8 else int(v[0]) for n, v in values.items()}
        return options | {"env_name": values["env_name"].tobytes().decode()}

    def act(self, actions: Array) -> None:
        self._library.act(actions)

    def observe(self) -> tuple[Array, dict[str, Array], Array]:
        firsts, obs, rewards, _ = self._library.observe()
        return rewards, obs, firsts

    def get_info(self) -> list[dict[str, Any]]:
        """The infos as of the last `observe`."""
        infos = {name: rows.copy() for name, rows in self._library.get_info_bufs().items()}
        return [{name: rows[index] for name, rows in infos.items()} for index in range(self.num)]

    def get_state(self) -> list[bytes]:
        room = ctypes.create_string_buffer(_LARGEST_STATE)
        sizes = (self.call_c_func("get_state", index, room, len(room)) for index in range(self.num))
        return [ctypes.string_at(room, size) for size in sizes]

    def set_state(self, states: list[bytes]) -> None:
        for index, state in zip(range(self.num), states, strict=True):
            self.call_c_func("set_state", index, state, len(state))
