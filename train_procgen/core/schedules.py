"""The learning rate, the clip range and the entropy coefficient, as they change during a run."""

from collections.abc import Callable, Mapping

from train_procgen.settings.training import SCHEDULED, TrainConfig

Schedule = Callable[[float], float]  # from the fraction of the run that is left to a value


class Schedules:
    """`functions` take the place of the settings of the same names."""

    def __init__(self, config: TrainConfig, functions: Mapping[str, Schedule]) -> None:
        self._config, self._functions = config, functions
        self._values: dict[str, float] = {}

    def move_to(self, left: float) -> None:
        """Compute the values for the update at which this fraction of the run is left."""
        for name in SCHEDULED:
            function = self._functions.get(name)
            value = function(left) if function else getattr(self._config, name)
            is_linear = getattr(self._config, f"{name}_schedule") == "linear"
            self._values[name] = value * left if is_linear else value

    def current(self, name: str) -> float:
        return float(self._values.get(name, getattr(self._config, name)))
