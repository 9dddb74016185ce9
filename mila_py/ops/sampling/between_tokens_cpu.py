"""What happens between two steps of generation. between_tokens.py says what each is for."""

from mila_py.compute.cpu.language import LANES, Span, cpu_kernel, load, store, where


@cpu_kernel
def advance(chunk: int, chunks: int, positions: Span) -> None:
    for row in range(len(positions)):
        positions[row] += 1


@cpu_kernel
def penalize(
    chunk: int, chunks: int, width: int, penalty: float,
    logits: Span, tokens: Span, seen: Span, bias: Span, scores: Span,
) -> None:  # fmt: skip
    """A penalty above 1 lowers a logit of either sign."""
    for row in range(chunk, len(tokens), chunks):
        seen[row * width + tokens[row]] = 1.0
        for first in range(0, width, LANES):
            at, count = row * width + first, width - first
            x = load(logits, at, count)
            penalized = where(x < 0.0, x * penalty, x / penalty)
            x = where(load(seen, at, count) > 0.0, penalized, x)
            store(scores, at, count, x + load(bias, at, count) if bias else x)
