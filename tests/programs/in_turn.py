"""Runs each command line of a JSON list as `python -m` does. All must end with the given code."""

import json
import runpy
import sys

expected, lines = int(sys.argv[1]), json.loads(sys.argv[2])
for name, arguments in lines:
    sys.argv[1:], code = arguments, 0
    try:
        runpy.run_module(f"train_procgen.{name}", run_name="__main__", alter_sys=True)
    except SystemExit as ending:
        code = ending.code
    assert code == expected, (name, arguments, code)
