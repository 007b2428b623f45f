"""Under mpiexec: prints the milliseconds that summing one gradient over the ranks takes."""

import math
import time

import numpy as np

from train_procgen.networks.spec import NetworkSpec
from train_procgen.runtime.ranks import Ranks

_CALLS = 200


def main() -> None:
    world, spec = Ranks(), NetworkSpec()
    shapes = spec.impala_shapes() | spec.head_shapes()
    gradient = np.zeros(sum(map(math.prod, shapes.values())), np.float32)
    world.sum(gradient)
    start = time.perf_counter()
    for _ in range(_CALLS):
        with world.together():  # training votes before each sum
            pass
        world.sum(gradient)
    if world.is_root:
        print((time.perf_counter() - start) / _CALLS * 1e3)


if __name__ == "__main__":
    main()
