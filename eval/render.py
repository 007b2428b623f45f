"""The same as `python -m train_procgen.render`."""

from train_procgen.render import main

if __name__ == "__main__":
    main()
