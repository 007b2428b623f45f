"""The console script. `train-procgen COMMAND` is the same as `python -m train_procgen.COMMAND`."""

import sys
from importlib import import_module

from train_procgen.errors import EXIT_REFUSED
from train_procgen.settings.spelling import nearest

_COMMANDS = {
    "train": "train an agent, alone or under mpiexec",
    "evaluate": "score stored agents on training levels and test levels",
    "dropout": "compare an agent's scores with dropout off, on and averaged",
    "render": "record a video of an agent",
    "collect": "write a dataset of an agent's episodes",
    "graph": "draw learning curves and tabulate final scores",
    "sweep": "train and evaluate methods x games x seeds from one file",
    "shrink": "copy finished runs with their logs and final weights alone",
    "check": "check each rank's device against the CPU, and time it",
}


def main() -> None:
    command, *arguments = sys.argv[1:] or ["--help"]
    if command in ("-h", "--help"):
        print("usage: train-procgen COMMAND [options]\n\ncommands, each with its own --help:")
        print("\n".join(f"  {name:<10}{about}" for name, about in _COMMANDS.items()))
    elif command in _COMMANDS:
        import_module(f"train_procgen.{command}").main(arguments)
    else:
        choices = f"{', '.join(_COMMANDS)}{nearest(command, _COMMANDS)}"
        print(f"error: {command} is not a command: use one of {choices}", file=sys.stderr)
        sys.exit(EXIT_REFUSED)


if __name__ == "__main__":
    main()
