"""The one place that imports mpi4py, and so starts MPI."""

import os
import warnings

import mpi4py

__all__ = ["MPI"]

os.environ.setdefault("UCX_DEBUG_SIGNO", "0")  # otherwise MPI's UCX transport catches SIGHUP
_under_open_mpi = "OMPI_COMM_WORLD_SIZE" in os.environ
if "PMI_SIZE" in os.environ:
    # MPICH's mpiexec may start ranks through srun, whose PMIX_ variables would make MPICH abort.
    for _name in [name for name in os.environ if name.startswith("PMIX_")]:
        del os.environ[_name]
if _under_open_mpi:
    mpi4py.rc(initialize=False, finalize=True)

with warnings.catch_warnings():
    # mpi4py warns on every rank of another MPI's launcher. launcher.py reports that only once.
    warnings.filterwarnings("ignore", "suspicious MPI execution environment")
    from mpi4py import MPI

    if _under_open_mpi and not MPI.Is_initialized():
        if MPI.get_vendor()[0] == "MPICH":
            # These variables would make MPICH abort before launcher.py can report the mismatch.
            for _name in [name for name in os.environ if name.startswith(("PMIX_", "PRTE_"))]:
                del os.environ[_name]
        MPI.Init_thread()
