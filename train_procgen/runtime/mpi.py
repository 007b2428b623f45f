"""The one place that imports mpi4py, and so starts MPI."""

import os
import warnings

import mpi4py

__all__ = ["MPI"]

os.environ.setdefault("UCX_DEBUG_SIGNO", "0")  # or MPI's transport takes SIGHUP for itself
_under_open_mpi = "OMPI_COMM_WORLD_SIZE" in os.environ
if "PMI_SIZE" in os.environ:
    # MPICH's mpiexec starts its ranks through srun, which may add these. MPICH would then abort.
    for _name in [name for name in os.environ if name.startswith("PMIX_")]:
        del os.environ[_name]
if _under_open_mpi:
    mpi4py.rc(initialize=False, finalize=True)

with warnings.catch_warnings():
    # It warns of a foreign launcher on every rank. launcher.py explains that once.
    warnings.filterwarnings("ignore", "suspicious MPI execution environment")
    from mpi4py import MPI

    if _under_open_mpi and not MPI.Is_initialized():
        if MPI.get_vendor()[0] == "MPICH":
            # At the sight of these MPICH would abort, before launcher.py could say what is wrong.
            for _name in [name for name in os.environ if name.startswith(("PMIX_", "PRTE_"))]:
                del os.environ[_name]
        MPI.Init_thread()
