"""Under mpiexec -np 3: how busy ranks are while they wait for rank 0, and their threads."""

import json
import time

import joblib

from train_procgen.runtime.host import share_host
from train_procgen.runtime.ranks import Ranks
from train_procgen.runtime.workers import WorkerGroup

world = Ranks()
threads = share_host(WorkerGroup(world, float(world.rank < 2))).threads
start = time.process_time()
world.from_root(lambda: time.sleep(2))
report = {
    "busy_share": world.gather((time.process_time() - start) / 2),
    "threads": world.gather(threads),
    "cores": joblib.cpu_count(),
}
if world.is_root:
    print(json.dumps(report))
