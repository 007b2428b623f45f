"""Algorithms that get stuck at a known point, so that a signal cannot come too early or too late.

Each then makes the file `stuck` in the run folder.
"""

import time
from pathlib import Path

from train_procgen import PPO2


class InSetup(PPO2):
    def setup(self):
        Path(self.config.log_dir, "stuck").touch()
        while True:
            time.sleep(0.01)


class InSecondUpdate(PPO2):
    """It goes on taking steps, so its weights are no longer those of the first update."""

    def update(self, rollout):
        metrics = super().update(rollout)
        while self.state.get("has_updated"):
            Path(self.config.log_dir, "stuck").touch()
            super().update(rollout)
        self.state["has_updated"] = True
        return metrics
