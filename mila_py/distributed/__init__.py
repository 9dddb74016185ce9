"""Data-parallel training: the same script, run as several ranks by `mpiexec` or `srun`."""

from mila_py.distributed.group import Group, init

__all__ = ["Group", "init"]
