"""The four experiments of Cobbe et al., independent of how many ranks run them."""

from typing import NamedTuple


class Preset(NamedTuple):
    distribution_mode: str
    num_levels: int
    global_envs: int
    global_timesteps: int
    test_worker_interval: int


PRESETS = {
    "easy-all": Preset("easy", 0, 64, 25_000_000, 0),
    "easy-200": Preset("easy", 200, 64, 25_000_000, 2),
    "hard-all": Preset("hard", 0, 256, 200_000_000, 0),
    "hard-500": Preset("hard", 500, 256, 200_000_000, 2),
}
