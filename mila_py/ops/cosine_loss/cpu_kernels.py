"""The cosine loss: one pass over each row, forward and backward."""

from mila_py.compute.cpu.language import (
    LANES,
    Lanes,
    Row,
    Span,
    at_least,
    at_most,
    cpu_kernel,
    inline,
    loss_gradient,
    my_rows,
    prefetch,
    row_at,
    splat,
    sqrt,
    store_loss_sums,
    where,
)
from mila_py.ops.common.overflow import any_shrinks, scaled_sums, shrink_for

# Backward starts at the end, which forward has just left in the cache. But memory is fetched faster
# in ascending order, so it goes upwards within each run of this many elements.
_RUN = 1 << 14
_AHEAD, _LEAST_TO_PREFETCH = 256, 1 << 20


@inline
def _add_products(
    row: Row, a: Span, b: Span, i: int, ab: Lanes, aa: Lanes, bb: Lanes
) -> tuple[Lanes, Lanes, Lanes]:
    p, q = row.load(a, i), row.load(b, i)
    return ab + p * q, aa + p * p, bb + q * q


@cpu_kernel
def forward(
    chunk: int, chunks: int, strided: int, rows: int, width: int, inner: int,
    losses: Span, partials: Span, a: Span, b: Span, row_weights: Span,
    cosines: Span, a_norms: Span, b_norms: Span, weights: Span, epsilon: float,
) -> None:  # fmt: skip
    loss_sum = weight_sum = 0.0
    for n in my_rows(chunk, chunks, strided, rows, inner):
        row = row_at(n, strided, width, inner)
        ab = aa = bb = splat(0)
        quarter = row.quarter()
        for i in range(0, quarter, LANES):
            for part in range(4):
                ab, aa, bb = _add_products(row, a, b, i + part * quarter, ab, aa, bb)
        for i in row.steps_from(4 * quarter):
            ab, aa, bb = _add_products(row, a, b, i, ab, aa, bb)
        ab, aa, bb = row.sum(ab), row.sum(aa), row.sum(bb)
        sa, sb = shrink_for(aa), shrink_for(bb)
        if any_shrinks(sa * sb):
            ab, aa, bb = scaled_sums(row, a, sa, b, sb)
        ra, rb = 1 / at_least(sqrt(aa), epsilon * sa), 1 / at_least(sqrt(bb), epsilon * sb)
        cosine = ab * ra * rb
        weight = row.load_statistic(row_weights) if row_weights else splat(1)
        loss = where(weight == 0, 0, weight * at_most(at_least(1 - cosine, 0), 2))
        row.store_statistic(cosines, cosine)
        row.store_statistic(a_norms, ra * sa)
        row.store_statistic(b_norms, rb * sb)
        row.store_statistic(weights, weight)
        row.store_statistic(losses, loss)
        loss_sum += row.total(loss)
        weight_sum += row.total(weight)
    store_loss_sums(partials, chunk, chunks, loss_sum, weight_sum)


@cpu_kernel
def backward(
    chunk: int, chunks: int, strided: int, rows: int, width: int, inner: int,
    reduction: int, output_grad: Span, factor: float, total_weight: Span,
    a: Span, b: Span, da: Span, db: Span,
    cosines: Span, a_norms: Span, b_norms: Span, weights: Span, epsilon: float,
) -> None:  # fmt: skip
    clamped = 1 / splat(epsilon)
    ahead = _AHEAD if len(a) >= _LEAST_TO_PREFETCH else 0  # A branch in the loop would cost more.
    mine, run = my_rows(chunk, chunks, strided, rows, inner), max(1, _RUN // width)
    for stop in range(mine.stop, mine.start, -run):
        for n in range(max(stop - run, mine.start), stop):
            row = row_at(n, strided, width, inner)
            weight = row.load_statistic(weights)
            grad = weight * loss_gradient(row, reduction, output_grad, factor, total_weight)
            ra, rb = row.load_statistic(a_norms), row.load_statistic(b_norms)
            cosine = row.load_statistic(cosines)
            # A clamped norm is a constant, so its term drops out.
            a_cosine, b_cosine = where(ra == clamped, 0, cosine), where(rb == clamped, 0, cosine)
            for i in row.steps():
                prefetch(a, row.start + i + ahead)
                prefetch(b, row.start + i + ahead)
                p, q = row.load(a, i) * ra, row.load(b, i) * rb
                if da:
                    row.store_result(da, i, where(weight == 0, 0, grad * ra * (a_cosine * p - q)))
                if db:
                    row.store_result(db, i, where(weight == 0, 0, grad * rb * (b_cosine * q - p)))
