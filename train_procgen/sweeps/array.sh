# The body of a sweep's job array. Its task's command is in `command`.
"${command[@]}" &
job=$!

# Slurm sends USR1 two minutes before the time limit, and TERM for scancel. Both save the run.
trap 'signalled=1; kill -USR1 "$job"' USR1
trap 'signalled=1; cancelled=1; kill -USR1 "$job"' TERM
while signalled=; wait "$job"; code=$?; [ "$signalled" ]; do :; done  # a signal ends a wait early

task=${SLURM_ARRAY_JOB_ID}_$SLURM_ARRAY_TASK_ID
if [ "$code" = 75 ] && [ -z "$cancelled" ]; then scontrol requeue "$task"; fi
exit "$code"
