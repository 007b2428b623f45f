"""The train command, but the ranks in the first argument raise in their second update."""

import sys

from train_procgen.runtime.ranks import Ranks
from train_procgen.train import main
from train_procgen.training.trainer import Trainer

run_update = Trainer.run_update


def update_or_raise(self, on_phase):
    if self.update == 1 and str(Ranks().rank) in sys.argv[1]:
        raise ZeroDivisionError("a planted" + " fault")
    return run_update(self, on_phase)


sys.excepthook = lambda *error: sys.__excepthook__(*error)  # as error trackers install
Trainer.run_update = update_or_raise
main(sys.argv[2:])
