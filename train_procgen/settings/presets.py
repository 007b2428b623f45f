"""Presets: the four experiments of Cobbe et al. (arXiv 1912.01588), and two ways to learn."""

from typing import Any, NamedTuple

from train_procgen.settings.kinds import Choice, Listed


class Preset(NamedTuple):
    distribution_mode: str
    num_levels: int
    global_envs: int  # over all learners
    global_timesteps: int
    test_worker_interval: int


PRESETS = {
    "easy-all": Preset("easy", 0, 64, 25_000_000, 0),
    "easy-200": Preset("easy", 200, 64, 25_000_000, 2),
    "hard-all": Preset("hard", 0, 256, 200_000_000, 0),
    "hard-500": Preset("hard", 500, 256, 200_000_000, 2),
}

A2C: dict[str, Any] = {
    "nsteps": 5,
    "noptepochs": 1,
    "nminibatches": 1,
    "gamma": 0.99,
    "lam": 1.0,
    "ent_coef": 0.01,
    "max_grad_norm": 0.5,
    "lr": 7e-4,
    "lr_schedule": "linear",
    "clip_vf": False,
    "vf_coef": 1.0,  # baselines' 0.5, as A2C's value loss is not halved and PPO2's is
    "optimizer": "rmsprop",
    "policy_loss": "plain",
    "standardize_advantages": False,
}

# docs/fast.md gives the reason for each value.
FAST: dict[str, Any] = {
    "network": "impoola",
    "space_to_depth": 2,
    "optimizer": "muon",
    "lr": 2e-3,
    "lr_schedule": "linear",
    "weight_decay": 0.1,
    "noptepochs": 1,
    "nsteps": 64,
    "gamma": 0.99,
    "lam": 0.9,
    "vf_coef": 2.0,
    "global_envs": 64,
    "global_timesteps": 5_800_000,
}

# The presets that change how an agent learns. Each combines with any of the experiments, and
# overrides it.
RECIPES = {"a2c": A2C, "fast": FAST}


class PresetNames(Listed):
    """The names are stored joined by commas: the last experiment, and then the last recipe."""

    def __init__(self) -> None:
        super().__init__(Choice((*PRESETS, *RECIPES)), repeatable=True)

    def convert(self, value: Any) -> Any:
        names = super().convert(value)
        experiments, recipes = ([n for n in names if n in kind] for kind in (PRESETS, RECIPES))
        return ",".join(experiments[-1:] + recipes[-1:])


def experiment_in(presets: str | None) -> str | None:
    return next((name for name in names_in(presets) if name in PRESETS), None)


def names_in(presets: str | None) -> list[str]:
    return presets.split(",") if presets else []


def settings_of(presets: str | None) -> dict[str, Any]:
    """The settings that these presets, joined by commas, stand for."""
    settings: dict[str, Any] = {}
    for name in names_in(presets):
        settings |= PRESETS[name]._asdict() if name in PRESETS else RECIPES[name]
    return settings
