"""Under mpiexec: runs commands and scripts in turn, so that TensorFlow and Procgen load once.

Rank 0 reads each as a line of JSON, and answers with every rank's exit code and output.
"""

import json
import os
import sys
from pathlib import Path

from train_procgen.runtime.failure import join_job

sys.path.insert(0, str(Path(__file__).parent.parent))
from support import call_here, prepare_for_many_commands

world = join_job()  # an exception on one rank then ends all
prepare_for_many_commands()
while line := world.from_root(sys.stdin.readline):
    answers = world.gather(call_here(*json.loads(line)))
    if world.is_root:
        os.write(1, json.dumps(answers).encode() + b"\n")
