"""The four experiments of Cobbe et al., on any number of ranks; and baselines' A2C."""

from typing import Any, NamedTuple

from train_procgen.settings.kinds import Choice, Listed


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


class PresetNames(Listed):
    """The names are stored joined by commas. Of several experiments, the last one counts."""

    def __init__(self) -> None:
        super().__init__(Choice((*PRESETS, "a2c")), repeatable=True)

    def convert(self, value: Any) -> Any:
        names = super().convert(value)
        experiments = [name for name in names if name in PRESETS]
        return ",".join(experiments[-1:] + ["a2c"] * ("a2c" in names))


def experiment_in(presets: str | None) -> str | None:
    return next((name for name in (presets or "").split(",") if name in PRESETS), None)
