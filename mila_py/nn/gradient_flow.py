"""Which steps of backward are needed, and which gradients a user's `backward` leaves out.

A value that several calls read has the sum of their gradients. So each of those must reach the
`backward` of the call that made the value, or for `x` the result. A call whose `backward` is never
made, as is usual for an add, counts as handing on the gradient of its output.
"""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace

from mila_py.nn.steps import INPUT, OUTPUT_GRAD, Description, PartCall, Source, Step, Value


def needed_steps(where: str, calls: Description, wanted: bool) -> list[Step]:
    """Those that lead to a parameter's gradient, or if it is `wanted` to x's."""
    used = {calls.input_grad.source} if wanted and calls.input_grad else set()
    steps = []
    for step in reversed(calls.backward):
        if step.writes & used or (step.output_grad and step.node.learns):
            results = [r if r and r.source in used else None for r in step.results]
            steps.append(replace(step, results=results))
            used |= step.reads
    for node, which in used - {INPUT, OUTPUT_GRAD}:
        if node is None and isinstance(which, str):  # No step writes it, and this says why.
            raise RuntimeError(f"{where}: {which}")
    reached = {step.node for step in steps if step.output_grad}
    learning = {INPUT} if wanted else set()
    for step in (*calls.forward, *calls.backward):
        if step.node.learns and step.node not in reached:
            raise RuntimeError(
                f"{where}: backward never calls {step.name}.backward, so that part would not "
                "learn; call it, or freeze the part"
            )
        if step.node.learns or any(x.takes_gradient and x.source in learning for x in step.inputs):
            learning |= step.writes
    for source, message in calls.dropped:
        if source in learning:
            raise RuntimeError(f"{where}: {message}")
    return steps[::-1]


def dropped_gradients(forward: PartCall, backward: PartCall) -> Iterator[tuple[Source, str]]:
    name, called = forward.part._name, {call.name for call in forward.calls}
    backward_of = {c.name: c for c in backward.calls if c.output_grad and c.name in called}
    terms: dict[Source, set[Source]] = defaultdict(set)  # What each was put together from.
    for call in backward.calls:
        if call is not backward_of.get(call.name):
            made_of = set().union(*(terms[x.source] | {x.source} for x in call.given))
            terms.update(dict.fromkeys(call.writes, made_of))
    owed: dict[Source, dict[Source, str]] = defaultdict(dict)  # Gradients, and their readers.

    def missing(value: Value, what: str, given: Value) -> Iterator[tuple[Source, str]]:
        for gradient, reader in owed[value.source].items():
            if gradient != given.source and gradient not in terms[given.source]:
                message = (
                    f"{name}.backward drops the gradient of {what} that comes through {reader}; "
                    f"add it with a ResidualOp, or if that is meant, give {reader} "
                    "nn.stop_gradient() of it"
                )
                yield value.source, message

    owed[forward.results[0].source][backward.given[1].source] = "the output"
    for call in reversed(forward.calls):
        (output,), back = call.results, backward_of.get(call.name)
        if back and back.output_grad:
            yield from missing(output, f"the output of {call.name}", back.output_grad)
        for n, x in enumerate(call.inputs):
            if x.takes_gradient and x.dtype.is_floating and (handed := owed[output.source]):
                gradients = [r.source for r in back.results[n : n + 1] if r] if back else handed
                owed[x.source] |= dict.fromkeys(gradients, call.name)
    if backward.results[0]:
        yield from missing(forward.inputs[0], "x", backward.results[0])
