"""IMPALA's convolutions in C, forward and backward. docs/speed.md explains the design.

`stage.c` is the entry point, and includes the headers beside it. `library.py` loads the build that
suits this CPU, and `trunk.py` calls it on NumPy arrays. Nothing here needs TensorFlow.
"""
