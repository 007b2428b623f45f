"""Under mpiexec: runs one command after another, so that they share the import of TensorFlow.

Rank 0 reads each as a line of JSON, and answers with every rank's exit code and output.
"""

import json
import os
import sys
from pathlib import Path

from train_procgen.runtime.ranks import Ranks

sys.path.insert(0, str(Path(__file__).parent.parent))
from support import call_here

world = Ranks()
while line := world.from_root(sys.stdin.readline):
    answers = world.gather(call_here(*json.loads(line)))
    if world.is_root:
        os.write(1, json.dumps(answers).encode() + b"\n")
