"""What owns the tensors that operations borrow."""

from mila_py.nn.parameter import Parameter

__all__ = ["Parameter"]
