"""The train command, but the ranks in the first argument raise in their second update."""

import sys

from train_procgen.parallel.ranks import Ranks
from train_procgen.ppo2.trainer import Trainer
from train_procgen.train import main

advance = Trainer.advance


def advance_or_raise(self, poll):
    if self.update == 1 and str(Ranks().rank) in sys.argv[1]:
        raise ZeroDivisionError("a planted" + " fault")
    return advance(self, poll)


sys.excepthook = lambda *error: sys.__excepthook__(*error)  # as error trackers install
Trainer.advance = advance_or_raise
main(sys.argv[2:])
