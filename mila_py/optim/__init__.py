"""Optimisers, each fused over all of its parameters."""

from mila_py.optim.adamw import AdamW

__all__ = ["AdamW"]
