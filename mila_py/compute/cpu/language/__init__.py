"""What CPU kernels are written with. Importing this imports Numba."""

from mila_py.interrupts import uninterrupted

with uninterrupted():
    from mila_py.compute.cpu.language.jit import cpu_kernel, inline
    from mila_py.compute.cpu.language.losses import loss_gradient, store_loss_sums
    from mila_py.compute.cpu.language.rows import (
        Row,
        carry_partials,
        my_partials,
        my_rows,
        my_rows_reversed,
        row_at,
    )
    from mila_py.compute.cpu.language.simd import (
        LANES,
        Lanes,
        at_least,
        at_most,
        first_lanes,
        from_bits,
        lane_numbers,
        max_lanes,
        splat,
        sqrt,
        sum_lanes,
        to_bits,
        to_floats,
        where,
    )
    from mila_py.compute.cpu.language.spans import (
        Span,
        address_of,
        load,
        my_scratch,
        prefetch,
        share,
        share_vectors,
        span_at,
        store,
        store_result,
    )
    from mila_py.compute.cpu.language.vector_math import exp, exp_of_negative, log, tanh

__all__ = [
    "LANES",
    "Lanes",
    "Row",
    "Span",
    "address_of",
    "at_least",
    "at_most",
    "carry_partials",
    "cpu_kernel",
    "exp",
    "exp_of_negative",
    "first_lanes",
    "from_bits",
    "inline",
    "lane_numbers",
    "load",
    "log",
    "loss_gradient",
    "max_lanes",
    "my_partials",
    "my_rows",
    "my_rows_reversed",
    "my_scratch",
    "prefetch",
    "row_at",
    "share",
    "share_vectors",
    "span_at",
    "splat",
    "sqrt",
    "store",
    "store_loss_sums",
    "store_result",
    "sum_lanes",
    "tanh",
    "to_bits",
    "to_floats",
    "where",
]
