"""Finding out whether a launcher started this process as one of several, and reaching its MPI."""

import os
import sys
from typing import Any

# The number of ranks, from Open MPI, from MPICH and its relatives, and from srun. Slurm's is
# last because mpiexec may use srun to reach each machine. SLURM_NTASKS will not do: a batch script
# has it too, though it runs once.
_SIZES = ("OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "MV2_COMM_WORLD_SIZE", "SLURM_STEP_NUM_TASKS")
# Launchers that set only these leave it to MPI to tell the size.
_RANKS = ("PMIX_RANK", "PMI_RANK", "PMI_ID")


def connect() -> Any:
    """The module `mpi4py.MPI`, or None for a process on its own, which does not load it."""
    variable = next((name for name in _SIZES if os.environ.get(name, "").isdecimal()), None)
    size = int(os.environ[variable]) if variable else None
    variable = variable or next((name for name in _RANKS if name in os.environ), None)
    if size == 1 or (variable is None and "mpi4py.MPI" not in sys.modules):
        return None
    started = f"this process was started as one of {size or 'several'} ranks ({variable} is set)"
    try:
        from mpi4py import MPI
    except (ImportError, RuntimeError) as error:  # mpi4py raises the second if it finds no MPI.
        raise RuntimeError(
            f"distributed.init: {started}, but MPI cannot be loaded: "
            f"{str(error).partition(chr(10))[0]}. Install mpi4py with "
            '`pip install ".[mpi]"` in this package\'s folder, and an MPI library: '
            "the cluster's own, or `pip install mpich`"
        ) from error
    if not MPI.Is_initialized():
        MPI.Init()
    found = MPI.COMM_WORLD.Get_size()
    if size not in (None, found):
        raise RuntimeError(
            f"distributed.init: {started}, but MPI sees {found}. The launcher does not belong to "
            f"the library that mpi4py loaded, {MPI.get_vendor()[0]}: use that library's mpiexec, "
            "or tell srun its interface with --mpi=pmi2 or --mpi=pmix"
        )
    return MPI if found > 1 else None
