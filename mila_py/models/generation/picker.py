"""From a step's logits to its tokens: the penalty and bans, the draw, and the way to the host."""

from collections.abc import Sequence
from typing import Any

from mila_py import ops
from mila_py.compute import BuildContext, Graph, RuntimeMode
from mila_py.compute.cuda.mailbox import Mailbox
from mila_py.models.generation_settings import Sampling
from mila_py.ops.sampling.between_tokens import Penalty
from mila_py.tensor import Tensor


class Picker:
    """Writes an id for each row of `logits` to `tokens`, where the next step reads it.

    If it `runs_ahead`, a second pick may be launched before the first is read.
    """

    rows: list[list[int]]  # The prompts, and the tokens that have been read.
    going: list[int]  # Those of `rows` that have drawn no stop.

    def __init__(
        self, logits: Tensor, tokens: Tensor, sampling: Sampling, may_run_ahead: bool
    ) -> None:
        ctx: Any = logits.context
        self._tokens, self._sampling = tokens, sampling
        factor, bans = sampling.repetition_penalty, sampling.bans
        self._penalty = None
        if factor != 1 or any(bans):
            self._penalty = Penalty(ctx, logits.shape, factor, bans.always if any(bans) else None)
        self._op = op = ops.SamplingOp(ctx, sampling.config, (self._penalty or logits).dtype)
        op.build(BuildContext(logits.shape, RuntimeMode.INFERENCE))
        self.memory_size = op.state_memory_size + (self._penalty.nbytes if self._penalty else 0)
        self._graphs: dict[tuple[int, int], Graph] = {}  # By the logits' address and size.
        self.runs_ahead = may_run_ahead and not bans.read_the_text
        error = op.not_finite, op.not_finite_message
        self._mailbox = Mailbox(tokens, *error) if self.runs_ahead else None

    def serves(self, sampling: Sampling) -> bool:
        return sampling._replace(seed=0) == self._sampling._replace(seed=0)

    def start(self, rows: Sequence[Sequence[int]], drawn: int, seed: int) -> None:
        """Get ready to pick what follows these rows, as draw number `drawn` from this seed."""
        self.rows, self.going = list(map(list, rows)), list(range(len(rows)))
        self.seed, self.drawn, self.unread = seed, drawn, 0  # `drawn` counts those read.
        if self._mailbox:
            self._mailbox.posted.clear()
        if self._sampling.config.temperature:
            self._op.seek(seed, drawn)
        if self._penalty:
            self._penalty.start(rows)
        self._tokens[: len(rows)].copy_from([row[-1:] for row in rows])

    def pick(self, logits: Tensor) -> None:
        bans, drawn = self._sampling.bans, self.drawn + self.unread
        if self._penalty and any(bans):
            for n in self.going:
                row = self.rows[n]
                self._penalty.ban(n, bans.after(row, len(row) + self.unread, drawn))
        if (key := (logits.address, logits.size)) not in self._graphs:
            self._graphs[key] = self._op.context.capture(lambda: self._launch(logits))
        self._graphs[key].replay()
        if self._mailbox:
            self._mailbox.post()
        self.unread += 1

    def read(self) -> list[int]:
        """The tokens of the earliest pick that has not been read, for the rows that go on."""
        self.unread, self.drawn = self.unread - 1, self.drawn + 1
        tokens = self._mailbox.take() if self._mailbox else self._tokens.numpy().ravel().tolist()
        found = [tokens[n] for n in self.going]
        for n in self.going:
            self.rows[n].append(tokens[n])
        self.going = [n for n in self.going if tokens[n] not in self._sampling.stops]
        return found

    def _launch(self, logits: Tensor) -> None:
        tokens = self._tokens[: len(self.rows)]
        self._op.forward(self._penalty.scores(logits, tokens) if self._penalty else logits, tokens)
