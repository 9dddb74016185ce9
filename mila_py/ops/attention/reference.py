"""One head of attention in float64. Queries, keys and values are tokens × head_dim."""

import numpy as np
from numpy.typing import NDArray

from mila_py.compute.specs import Array


def visible(queries: int, keys: int, causal: bool, window: int | None) -> NDArray[np.bool_]:
    """Which keys each query sees. The queries belong to the last tokens among the keys."""
    distance = np.arange(keys - queries, keys)[:, None] - np.arange(keys)
    near = np.abs(distance) < min(window or keys, keys)
    return near & (distance >= 0) if causal else near


def weights(q: Array, k: Array, seen: NDArray[np.bool_], scale: float) -> Array:
    scores = np.where(seen, scale * q @ k.T, -np.inf)
    powers: Array = np.exp(scores - scores.max(axis=1, keepdims=True))
    return powers / powers.sum(axis=1, keepdims=True)


def forward(q: Array, k: Array, v: Array, seen: NDArray[np.bool_], scale: float) -> Array:
    return weights(q, k, seen, scale) @ v


def backward(
    q: Array, k: Array, v: Array, seen: NDArray[np.bool_], scale: float, dy: Array
) -> tuple[Array, Array, Array]:
    p, dp = weights(q, k, seen, scale), dy @ v.T
    ds = p * (dp - (p * dp).sum(axis=1, keepdims=True))
    return scale * ds @ k, scale * ds.T @ q, p.T @ dy
