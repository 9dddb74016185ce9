"""Finds the patterns of `ops/fusions.py` among the steps.

The buffer plan leaves room for each match. Whether its launch suits a call's shapes and bindings
is asked later. If not, the next shorter one is tried.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import NamedTuple

from mila_py.nn.steps import Step, Value
from mila_py.ops.fusions import FUSIONS, SCRATCH, STORED, Launch, Tensors, roles_of


class Match(NamedTuple):
    steps: dict[str, Step]  # By role.
    replace: Callable[..., Launch | None]

    @property
    def touched(self) -> list[Value]:
        """What the launch reads or writes. No two of these may share a buffer."""
        *earlier, last = self.steps.items()
        passed = [step.results[0] for role, step in earlier if role not in (STORED, SCRATCH)]
        values = (x for _, step in (*earlier, last) for x in (*step.given, *step.results))
        return [x for x in values if x not in passed]

    def launch(self, tensors: Tensors) -> Launch | None:
        """None if the steps must run apart in this call."""
        steps, values = self.steps.values(), self.touched
        if any(s.op.has_replaced_calls or s.node.advancing for s in steps):
            return None
        # The caller's tensor may be an earlier result, and the plan may be of other neighbours.
        written = [x for step in steps for x in step.results if x in values]
        pairs = ((x, y) for x in values for y in written if x.source != y.source)
        if any(tensors[x].overlaps(tensors[y]) for x, y in pairs):
            return None
        return self.replace(tensors, **self.steps)


def fuse(steps: Sequence[Step], result: Value | None) -> dict[Step, list[Match]]:
    """The patterns that begin at each step."""
    readers = Counter(x.source for step in steps for x in step.given)
    readers.update([result.source] if result else [])

    def feeds(role: str, step: Step, following: Step) -> bool:
        (value,) = step.results
        is_stored = role == STORED or step.writes == following.writes
        return value in following.inputs and (is_stored or readers[value.source] == 1)

    roles = [roles_of(step.op, bool(step.output_grad), step.node.trains) for step in steps]
    found: dict[Step, list[Match]] = {}
    for first, step in enumerate(steps):
        for pattern, replace in FUSIONS if roles[first] else ():
            end = first + len(pattern)
            if end <= len(steps) and all(map(set.__contains__, roles[first:end], pattern)):
                run = dict(zip(pattern, steps[first:end], strict=True))
                if all(feeds(*one, other) for one, (_, other) in pairwise(run.items())):
                    found.setdefault(step, []).append(Match(run, replace))
    return found
