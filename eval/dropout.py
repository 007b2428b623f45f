"""The same as `python -m train_procgen.dropout`."""

from train_procgen.dropout import main

if __name__ == "__main__":
    main()
