"""Checking an op, the package's or your own, against its reference."""

from mila_py.testing.check import check_op

__all__ = ["check_op"]
