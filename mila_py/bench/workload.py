"""A job to time, and how this package and PyTorch each do it."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, NamedTuple, Protocol, TypeAlias

from mila_py.bench import pytorch
from mila_py.compute import ExecutionContext, Operation
from mila_py.tensor import Shape, Tensor
from mila_py.tensor.data_type import as_data_type
from mila_py.testing.trial import Trial
from mila_py.tuning.limits import sets_to_rotate
from mila_py.tuning.timer import Call

FORWARD, BOTH = "forward", "forward + backward"
EAGER, COMPILED = "eager", "compiled"

#: Takes the `torch` module, then an op's inputs and parameters by name, and gives its output.
Formula: TypeAlias = Callable[..., Any]


class Peer(NamedTuple):
    """One way for PyTorch to do the job. `prepare` gives its calls, or raises if it is wrong."""

    mode: str
    form: str
    prepare: Callable[[], Sequence[Call]]


@dataclass(frozen=True)
class Contest:
    """Calls of ours that have been checked, and the peers to time beside them."""

    passes: str
    calls: Sequence[Call]
    peers: Sequence[Peer]
    bytes_moved: int  # The least possible: each pass reads or writes each of its tensors once.
    footprint: int


class Workload(Protocol):
    @property
    def passes(self) -> tuple[str, ...]: ...

    @property
    def label(self) -> str: ...

    def contests(self, context: ExecutionContext, torch: Any) -> Iterator[Contest]:
        """Raises AssertionError if our result is wrong. With `torch` None, there are no peers."""


@dataclass(frozen=True)
class OpWorkload:
    """An op on one shape. Each of `formulas` is timed, eager and compiled; the fastest counts."""

    op_class: type[Operation]
    config: Any
    shape: Shape
    formulas: Sequence[Formula]
    _: KW_ONLY
    dtype: str = "fp32"
    passes: tuple[str, ...] = (FORWARD, BOTH)
    fixed: tuple[str, ...] = ()  # Inputs whose gradient neither side computes.
    # As a formula, with the output after `torch`; it gives a forward call that does not allocate.
    into: Callable[..., Call] | None = None
    note: str = ""

    @property
    def label(self) -> str:
        words = self.op_class.__name__, "×".join(map(str, self.shape)), self.note, self.dtype
        return " ".join(filter(None, words))

    def contests(self, context: ExecutionContext, torch: Any) -> Iterator[Contest]:
        op = self.op_class(context, self.config, self.dtype)
        trials = [Trial(op, self.shape)]
        trials[0].verify()
        for passes in self.passes:
            touched = self._touched(trials[0], passes)
            footprint = sum(tensor.nbytes for tensor in set(touched))
            sets = sets_to_rotate(context, footprint)
            trials += [Trial(op, self.shape) for _ in range(sets - len(trials))]
            calls = [self._ours(trial, passes) for trial in trials]
            peers = list(self._peers(torch, trials, passes)) if torch else []
            yield Contest(passes, calls, peers, sum(tensor.nbytes for tensor in touched), footprint)

    def _gradients(self, trial: Trial) -> dict[str, Tensor]:
        every = trial.input_grads | trial.gradients
        return {name: tensor for name, tensor in every.items() if name not in self.fixed}

    def _touched(self, trial: Trial, passes: str) -> list[Tensor]:
        read = [*trial.inputs.values(), *trial.parameters.values()]
        if passes == FORWARD:
            return [*read, trial.output]
        # The parameters' gradients are read as well as written.
        gradients = [*self._gradients(trial).values(), *trial.gradients.values()]
        return [*read, trial.output, *read, trial.output_grad, *gradients]

    def _ours(self, trial: Trial, passes: str) -> Call:
        forward = trial.forward
        if passes == FORWARD:
            return forward
        gradients = map(self._gradients(trial).get, trial.inputs)
        arguments = *trial.inputs.values(), trial.output_grad, *gradients
        backward = functools.partial(trial.op.backward, *arguments)

        def step() -> None:
            forward()
            backward()

        return step

    def _peers(self, torch: Any, trials: Sequence[Trial], passes: str) -> Iterator[Peer]:
        first = trials[0]
        for gradient in first.gradients.values():
            gradient.fill(0)
        self._ours(first, passes)()
        results = {"output": first.output, **(self._gradients(first) if passes == BOTH else {})}
        expected = {name: pytorch.view(torch, tensor).clone() for name, tensor in results.items()}

        def check(values: Sequence[Any]) -> None:
            for (name, ours), theirs in zip(expected.items(), values, strict=True):
                what = "the output" if name == "output" else f"the gradient of {name}"
                pytorch.check(torch, what, theirs, ours, as_data_type(self.dtype))

        def prepare(formula: Formula, mode: str) -> list[Call]:
            if mode == COMPILED:
                formula = torch.compile(formula, dynamic=False, fullgraph=True)
            calls = [self._theirs(torch, formula, trial, passes) for trial in trials]
            values = calls[0]()
            check([values] if passes == FORWARD else values)
            return list(calls)

        def prepare_into(into: Callable[..., Call]) -> list[Call]:
            calls = [into(torch, pytorch.view(torch, t.output), **_views(torch, t)) for t in trials]
            first.output.fill(float("nan"))
            calls[0]()
            check([pytorch.view(torch, first.output)])
            return calls

        for formula in self.formulas:
            for mode in (EAGER, COMPILED):
                yield Peer(mode, formula.__name__, functools.partial(prepare, formula, mode))
        if self.into and passes == FORWARD:
            yield Peer(EAGER, self.into.__name__, functools.partial(prepare_into, self.into))

    def _theirs(self, torch: Any, formula: Formula, trial: Trial, passes: str) -> Callable[[], Any]:
        arguments = _views(torch, trial)
        forward = functools.partial(formula, torch, **arguments)
        if passes == FORWARD:
            return forward
        leaves = [arguments[name].requires_grad_() for name in self._gradients(trial)]
        output_grad = pytorch.view(torch, trial.output_grad)

        def step() -> tuple[Any, ...]:
            # Unlike `backward`, `grad` adds to nothing, which is PyTorch's cheapest way.
            output = forward()
            return output, *torch.autograd.grad(output, leaves, output_grad.to(output.dtype))

        return step


def _views(torch: Any, trial: Trial) -> Mapping[str, Any]:
    tensors = trial.inputs | trial.parameters
    return {name: pytorch.view(torch, tensor) for name, tensor in tensors.items()}
