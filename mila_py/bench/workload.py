"""A job to time, and how this package and PyTorch each do it."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, TypeAlias

from mila_py.bench import array_code, memory, pytorch
from mila_py.compute import CudaExecutionContext, ExecutionContext, Operation
from mila_py.tensor import Shape, Tensor
from mila_py.tensor.data_type import as_data_type
from mila_py.testing.trial import Trial
from mila_py.tuning.limits import sets_to_rotate
from mila_py.tuning.timer import Call
from mila_py.tuning.work import work_of

if TYPE_CHECKING:
    from mila_py.bench.result import Result
    from mila_py.bench.solo import SoloContest

FORWARD, BOTH = "forward", "forward + backward"
OURS, GRAPH = "ours", "graph"
EAGER, COMPILED, CUPY = "eager", "compiled", "cupy"
LLAMA_CPP = "llama.cpp"
ALONE = "alone"  # One rank with the work that ours shares among several.

#: Takes the `torch` module, then an op's inputs and parameters by name, and gives its output.
Formula: TypeAlias = Callable[..., Any]
#: Takes a contender's call, and gives its peak memory in bytes if the system tells.
Gauge: TypeAlias = Callable[[Call], int | None]

# The workloads that have been checked on a context, by id, with what has been compiled for each.
_seen: weakref.WeakKeyDictionary[ExecutionContext, dict[int, Any]] = weakref.WeakKeyDictionary()


class Peer(NamedTuple):
    """Another library's way to do the job.

    `prepare` gives its calls, of which it has made the first, or raises if it is wrong.
    """

    mode: str
    form: str
    prepare: Callable[[], Sequence[Call]]
    peak: Gauge | None = None


@dataclass(frozen=True)
class Contest:
    """Calls of ours that have been checked, and the peers to time beside them."""

    passes: str
    calls: Sequence[Call]
    peers: Sequence[Peer]
    bytes_moved: int  # The least possible: each pass reads or writes each of its tensors once.
    footprint: int
    _: KW_ONLY
    flops: int = 0  # In matrix products.
    launches: int = 1
    only_reads: bool = False
    dtype: str = "fp32"
    peak: Gauge | None = None
    checked: bool = True  # If not, the peers are its only check, and one that differs rejects it.


class Workload(Protocol):
    """What `bench.run` times: an `OpWorkload`, a `StepWorkload`, or anything with these members."""

    @property
    def passes(self) -> tuple[str, ...]: ...

    @property
    def label(self) -> str: ...

    def contests(
        self, context: ExecutionContext, torch: Any
    ) -> Iterator[Contest | SoloContest | Result | Callable[[], Result]]:
        """Raises AssertionError if our result is wrong. `torch` is None if it cannot be used.

        A job that runs elsewhere, as several ranks do, times itself. It yields its `Result`, or
        a function that gives a new one at each call.
        """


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
    # As a formula, with `cupy` for `torch`. For the default, see `array_code.prepare`.
    array_code: Formula | None = None
    peak_memory: bool = False  # Whether to measure it, which takes one more call of each side.

    @property
    def label(self) -> str:
        words = self.op_class.__name__, "×".join(map(str, self.shape)), self.note, self.dtype
        return " ".join(filter(None, words))

    def contests(self, context: ExecutionContext, torch: Any) -> Iterator[Contest]:
        op = self.op_class(context, self.config, self.dtype)
        trials = [Trial(op, self.shape)]
        first, on_gpu = trials[0], isinstance(context, CudaExecutionContext)
        if id(self) not in _seen.setdefault(context, {}):  # The values are the same each time.
            first.verify(capture=on_gpu)
            _seen[context][id(self)] = self, {}
        for passes in self.passes:
            work = work_of(first, self._backward(first) if passes == BOTH else None)
            sets = sets_to_rotate(context, work.footprint)
            trials += [Trial(op, self.shape) for _ in range(sets - len(trials))]
            calls = [self._ours(trial, passes) for trial in trials]
            peers = list(self._peers(torch, trials, passes)) if torch else []
            if on_gpu and passes == FORWARD:
                prepare = functools.partial(array_code.prepare, self.array_code, trials)
                peers.append(Peer(CUPY, "arrays", prepare))
            written = [first.output, *(self._gradients(first).values() if passes == BOTH else ())]
            held = first.op.state_memory_size + sum(tensor.nbytes for tensor in written)
            yield Contest(passes, calls, peers, **vars(work), peak=self._gauge(first, passes, held))

    def _gradients(self, trial: Trial) -> dict[str, Tensor]:
        every = trial.input_grads | trial.gradients
        return {name: tensor for name, tensor in every.items() if name not in self.fixed}

    def _gauge(self, trial: Trial, passes: str, held: int = 0) -> Gauge | None:
        """Both sides hold what they read. We also hold our results, where a peer allocates them."""
        read = [*trial.inputs.values(), *trial.parameters.values()]
        held += sum(t.nbytes for t in read) + (trial.output_grad.nbytes if passes == BOTH else 0)
        gauge = functools.partial(memory.peak, trial.op.context, held=held)
        return gauge if self.peak_memory else None

    def _backward(self, trial: Trial) -> Call:
        gradients = map(self._gradients(trial).get, trial.inputs)
        arguments = *trial.inputs.values(), trial.output_grad, *gradients
        return functools.partial(trial.op.backward, *arguments)

    def _ours(self, trial: Trial, passes: str) -> Call:
        forward = trial.forward
        if passes == FORWARD:
            return forward
        backward = self._backward(trial)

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
                _, compiled = _seen.get(first.op.context, {}).get(id(self), (self, {}))
                if (formula, passes) not in compiled:
                    compiled[formula, passes] = pytorch.compile_alone(torch, formula)
                formula = compiled[formula, passes]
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

        gauge = self._gauge(first, passes)
        for formula in self.formulas:
            for mode in (EAGER, COMPILED):
                yield Peer(mode, formula.__name__, functools.partial(prepare, formula, mode), gauge)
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
