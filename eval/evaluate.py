"""The same as `python -m train_procgen.evaluate`."""

from train_procgen.evaluate import main

if __name__ == "__main__":
    main()
