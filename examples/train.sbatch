#!/bin/bash
# Trains one run under Slurm, across as many time limits as it takes. With the package's environment
# active, give it train's flags. Options of sbatch, before the script's name, replace those below.
#
#   sbatch examples/train.sbatch --preset hard-500 --env_name starpilot --log_dir logs/starpilot
#
#SBATCH --nodes=1 --ntasks=8 --cpus-per-task=8 --gpus-per-node=4 --time=24:00:00
#SBATCH --requeue --open-mode=append --signal=B:USR1@120

mpiexec -np "$SLURM_NTASKS" train-procgen train --log_dir "logs/job-$SLURM_JOB_ID" --resume "$@" &
job=$!

# Slurm sends USR1 two minutes before the time limit, and TERM for scancel. Both save the run.
trap 'signalled=1; kill -USR1 "$job"' USR1
trap 'signalled=1; cancelled=1; kill -USR1 "$job"' TERM
while signalled=; wait "$job"; code=$?; [ "$signalled" ]; do :; done  # a signal ends a wait early

task=${SLURM_ARRAY_JOB_ID:-$SLURM_JOB_ID}${SLURM_ARRAY_TASK_ID:+_$SLURM_ARRAY_TASK_ID}
if [ "$code" = 75 ] && [ -z "$cancelled" ]; then scontrol requeue "$task"; fi
exit "$code"
