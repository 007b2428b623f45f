"""Under mpiexec -np 2: checks PPG's rewards, returns and advantages against its authors'."""

from reference import ppg_rollout_errors

from train_procgen.runtime.ranks import Ranks

errors = Ranks().gather(ppg_rollout_errors(Ranks(), "two_ranks"))
if errors:
    print(max(errors))
