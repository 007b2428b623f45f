"""Hides the notices that TensorFlow, gym and MPI write to standard error."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress


@contextmanager
def quietly() -> Iterator[None]:
    """Discard what the block writes to standard error, from Python and from C alike."""
    with suppress(OSError):
        sys.stderr.flush()
    saved = os.dup(2)
    with open(os.devnull, "w") as nowhere:
        os.dup2(nowhere.fileno(), 2)
        try:
            yield
        finally:
            os.dup2(saved, 2)
            os.close(saved)
