"""The learning algorithms, one per file."""

from train_procgen.algorithms.daac import DAAC
from train_procgen.algorithms.ppg import PPG
from train_procgen.algorithms.ppo2 import PPO2
from train_procgen.core.parts import Algorithm

ALGORITHMS: dict[str, type[Algorithm]] = {"ppo2": PPO2, "ppg": PPG, "daac": DAAC}
