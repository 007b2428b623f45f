"""Runs each command line of a JSON list, and fails unless every one is refused."""

import json
import sys
from importlib import import_module

for name, arguments in json.loads(sys.argv[1]):
    try:
        import_module(f"train_procgen.{name}").main(arguments)
    except SystemExit as ending:
        assert ending.code == 2, (name, arguments)
    else:
        sys.exit(f"not refused: {name} {arguments}")
