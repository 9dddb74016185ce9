"""The vector add, where the call is all of the cost and where memory is."""

import functools
from typing import Any

from mila_py.bench.workload import FORWARD, OpWorkload
from mila_py.ops.residual import ResidualConfig, ResidualOp
from mila_py.tuning.timer import Call


def add(torch: Any, a: Any, b: Any) -> Any:
    return a + b


def add_into(torch: Any, out: Any, a: Any, b: Any) -> Call:
    return functools.partial(torch.add, a, b, out=out)


WORKLOADS = [
    OpWorkload(
        ResidualOp,
        ResidualConfig(),
        (size,),
        [add],
        into=add_into,
        passes=(FORWARD,),
        array_code=add,
    )
    for size in (256, 1 << 25)
]
