"""CuPy's own array code as a peer on a GPU: a kernel and an allocation for each operator."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from mila_py.bench.pytorch import check_error
from mila_py.testing.trial import Trial
from mila_py.tuning.timer import Call


def prepare(formula: Callable[..., Any] | None, trials: Sequence[Trial]) -> list[Call]:
    """A forward for each trial. With no formula, NumPy hands the reference's steps to CuPy."""
    import cupy

    def forward(trial: Trial) -> Callable[[], Any]:
        inputs = {name: tensor.data for name, tensor in trial.inputs.items()}
        parameters = {name: tensor.data for name, tensor in trial.parameters.items()}
        if formula:
            return functools.partial(formula, cupy, **inputs, **parameters)
        return functools.partial(trial.op.reference, list(inputs.values()), parameters)

    first, calls = trials[0], list(map(forward, trials))
    theirs = cupy.asnumpy(calls[0]()).astype(np.float32)
    first.forward()
    ours = first.output.numpy().astype(np.float32)
    if theirs.shape != ours.shape:
        raise AssertionError(f"the output has shape {theirs.shape}, not {ours.shape}")
    check_error("the output", np.abs(theirs - ours).max(), np.abs(ours).max(), first.op.data_type)
    return list(calls)
