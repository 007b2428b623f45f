"""Under mpiexec -np 2: the reference's three calls of train, with and without a test worker."""

import sys
from types import SimpleNamespace

import numpy as np
from mpi4py import MPI
from reference import ONE_RANK, minibatch

from train_procgen import Model, load_model

checkpoint, out = sys.argv[1:]
rank = MPI.COMM_WORLD.rank
with_tester = Model(
    network="impala",
    ob_space=SimpleNamespace(shape=(64, 64, 3)),
    ac_space=SimpleNamespace(n=15),
    mpi_rank_weight=1 - rank,
    precision="float32",
)
with_tester.load(checkpoint)
models = {
    "two_learners": load_model(checkpoint, precision="float32", comm=MPI.COMM_WORLD),
    "learner_and_tester": with_tester,
}
for name, model in models.items():
    rows = slice(16 * rank, 16 * rank + 16)
    stats = [model.train(5e-4, 0.2, *minibatch(rows)) for _ in range(3)]
    values = model.value(ONE_RANK["obs"])
    np.savez(f"{out}/{name}-{rank}", stats=stats, values=values, **model.get_weights())
