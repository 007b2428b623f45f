"""The learning algorithms, one per file."""

from train_procgen.methods.base import Algorithm
from train_procgen.methods.daac import DAAC
from train_procgen.methods.ppg import PPG
from train_procgen.methods.ppo2 import PPO2

ALGORITHMS: dict[str, type[Algorithm]] = {"ppo2": PPO2, "ppg": PPG, "daac": DAAC}
