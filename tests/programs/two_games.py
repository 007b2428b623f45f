"""Under mpiexec -np 2: `learn`, where each learner has another game and other levels."""

import sys

from mpi4py import MPI

from train_procgen import learn

if sys.version_info < (3, 13):
    from procgen import ProcgenEnv
else:
    from procgen_gym import ProcgenVecEnv as ProcgenEnv

rank = MPI.COMM_WORLD.rank
env = ProcgenEnv(2, ("maze", "heist")[rank], num_levels=5, start_level=100 * rank)
learn(network="impala", depths=[2], env=env, total_timesteps=8, nsteps=4, log_dir=sys.argv[1])
