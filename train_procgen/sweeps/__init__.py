"""All of the sweep command: its file, the state of its runs, and running them here or on Slurm."""
