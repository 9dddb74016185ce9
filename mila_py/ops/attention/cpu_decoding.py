"""Filling the KV cache, and attention of one new token, whose time goes to reading the cache."""

from mila_py.compute.cpu.language import (
    LANES,
    Span,
    at_least,
    cpu_kernel,
    first_lanes,
    inline,
    load,
    max_lanes,
    prefetch,
    share,
    splat,
    store,
    sum_lanes,
    where,
)
from mila_py.compute.cpu.language.spans import my_scratch
from mila_py.ops.attention.cpu_call import Call, piece, place
from mila_py.ops.attention.cpu_panels import LOWEST, clear, padded, weight


def scratch_size(group: int, head_dim: int) -> int:
    """A vector of weights; and for each head a query, sums, a largest score and a total."""
    return LANES + group * 2 * (padded(head_dim) + LANES)


@cpu_kernel
def append(
    chunk: int, chunks: int, rows: int, tokens: int, heads: int, kv_heads: int, head_dim: int,
    back: int, ahead: int, capacity: int, slots: int, lengths: Span, positions: Span,
    x: Span, cache: Span, overflow: Span,
) -> None:  # fmt: skip
    call = Call(rows, tokens, heads, kv_heads, head_dim, back, ahead, capacity, slots)
    for task in range(chunk, rows * 2 * kv_heads, chunks):
        row, head = divmod(task, 2 * kv_heads)
        start, length = place(call, lengths, positions, row)
        if length != call.length(lengths, row):
            overflow[0] = 1
        for token in range(length):
            at, to = call.packed(row, token, heads + head), call.cached(row, start + token, head)
            for d in range(0, head_dim, LANES):
                store(cache, to + d, head_dim - d, load(x, at + d, head_dim - d))


@inline
def _attend_block(
    cache: Span, k: int, v: int, count: int, size: int, head: Span, p: Span, fetches: bool
) -> None:
    """Take up to `LANES` keys and values, from offsets `k` and `v`, into one head's sums."""
    pitch = padded(size)
    for j in range(count):
        dot = splat(0)
        for d in range(0, size, LANES):
            if fetches:
                prefetch(cache, k + (j + LANES) * size + d)
                prefetch(cache, v + (j + LANES) * size + d)
            dot += load(head, d, LANES) * load(cache, k + j * size + d, size - d)
        p[j] = sum_lanes(dot)
    scores, before = load(p, 0, count), load(head, 2 * pitch, LANES)
    largest = splat(max_lanes(at_least(before, where(first_lanes(count), scores, LOWEST))))
    weights = where(first_lanes(count), weight(scores - largest), 0.0)
    shrink = weight(before - largest)
    store(p, 0, LANES, weights)
    store(head, 2 * pitch, LANES, largest)
    store(head, 2 * pitch + LANES, LANES, weights + shrink * load(head, 2 * pitch + LANES, LANES))
    for d in range(0, size, LANES):
        even = odd = splat(0)  # Two chains, to cover a multiply-add's latency.
        for j in range(count):
            even, odd = odd, even + p[j] * load(cache, v + j * size + d, size - d)
        store(head, pitch + d, LANES, even + odd + shrink * load(head, pitch + d, LANES))


@cpu_kernel
def decode(
    chunk: int, chunks: int, rows: int, tokens: int, heads: int, kv_heads: int, head_dim: int,
    back: int, ahead: int, capacity: int, slots: int, lengths: Span, positions: Span, scale: float,
    x: Span, cache: Span, y: Span, scratch: Span,
) -> None:  # fmt: skip
    """Chunks share out the query heads. Those with one key head take each block of it in turn."""
    call = Call(rows, tokens, heads, kv_heads, head_dim, back, ahead, capacity, slots)
    p, pitch, group = my_scratch(scratch, chunk, chunks), padded(head_dim), heads // kv_heads
    room = 2 * (pitch + LANES)
    task, stop = share(rows * heads, chunk, chunks)
    while task < stop:
        row, first = divmod(task, heads)
        run = min(stop - task, group - first % group)
        start, length = place(call, lengths, positions, row)
        for n in range(run):
            head, at = piece(p, LANES + n * room, room), call.packed(row, 0, first + n)
            clear(head, room)
            store(head, 2 * pitch, LANES, splat(LOWEST))
            for d in range(0, head_dim, LANES):
                store(head, d, LANES, scale * load(x, at + d, head_dim - d))
        key = max(0, start - back)
        while key < start + length:
            k = call.cached(row, key, first // group)
            v = k + call.cached(0, 0, kv_heads)
            count = min(LANES, call.unbroken(key, start + length))
            key += count
            for n in range(run):
                head = piece(p, LANES + n * room, room)
                _attend_block(cache, k, v, count, head_dim, head, p, n == 0)
        for n in range(run):
            head, to = piece(p, LANES + n * room, room), call.merged(row, 0, first + n)
            total = sum_lanes(load(head, 2 * pitch + LANES, LANES))
            for d in range(0, head_dim, LANES):
                value = where(length > 0, load(head, pitch + d, LANES) / total, 0.0)
                store(y, to + d, head_dim - d, value)
        task += run
