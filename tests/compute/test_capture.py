import copy
import gc
import pickle

import numpy as np
import pytest

import mila_py as mila
from mila_py import TrainingMode
from mila_py.compute import CpuOperation, CudaOperation
from mila_py.ops import RmsNormConfig, RmsNormOp


@pytest.fixture
def norm(ctx):
    op = RmsNormOp(ctx, RmsNormConfig(2, has_bias=False, epsilon=0))
    op.set_parameters(ctx.ones(2))
    op.set_gradients(ctx.zeros(2))
    op.build((1, 2))
    return op


def test_capture_runs_nothing_and_replay_reads_fresh_data(ctx, norm):
    x, y, copy = ctx.ones((1, 2)), ctx.zeros((1, 2)), ctx.zeros((1, 2), "bf16")

    def step():
        norm.forward(x, y)
        copy.copy_from(y)
        y.fill(5)

    graph = ctx.capture(step)
    assert not y.numpy().any() and not copy.numpy().any()
    x.copy_from([[-3, 3]])
    graph.replay()
    assert copy.numpy().tolist() == [[-1, 1]] and y.numpy().tolist() == [[5, 5]]


def test_a_replay_counts_as_its_forward_and_a_capture_does_not(ctx, norm):
    x, y = ctx.ones((1, 2)), ctx.ones((1, 2))
    graph = ctx.capture(lambda: norm.forward(x, y))
    with pytest.raises(RuntimeError, match="there was no forward"):
        norm.backward(x, y, None)
    graph.replay()
    norm.backward(x, y, None)
    assert norm.gradient("weight").numpy().tolist() == [1, 1]


def test_a_graph_holds_its_tensors(ctx, norm):
    y, temporaries = ctx.empty((1, 2)), [ctx.tensor([[2.0, -2.0]])]
    norm.forward(temporaries[0], y)  # A call that is already known must be held too.
    graph = ctx.capture(lambda: norm.forward(temporaries.pop(), y))
    gc.collect()
    others = [ctx.zeros((1, 2)) for _ in range(8)]
    y.fill(0)
    graph.replay()
    assert y.numpy().tolist() == [[1, -1]] and not any(t.numpy().any() for t in others)


def test_what_cannot_be_recorded_raises_and_leaves_the_context_usable(ctx, norm):
    x, y, other = ctx.ones((1, 2)), ctx.zeros((1, 2)), mila.CudaExecutionContext().zeros(1)
    for bad in (
        x.numpy,
        x[:1].reshape(-1)[:1].item,
        lambda: x.data,
        lambda: x.copy_from(np.zeros((1, 2))),
        lambda: ctx.empty(1),
        lambda: ctx.tensor([1.0]),
        ctx.synchronize,
        lambda: ctx.capture(print),
        lambda: norm.build((1, 2)),
        lambda: norm.set_parameters(x.reshape(2)),
        lambda: norm.set_training_mode(TrainingMode.EVAL),
        lambda: other.fill(1),
    ):
        with pytest.raises(RuntimeError, match="capture"):
            ctx.capture(lambda bad=bad: (norm.forward(x, y), bad()))
    assert not y.numpy().any()
    norm.forward(x, y)
    assert y.numpy().all()


@pytest.mark.parametrize(
    "change",
    [
        lambda op: op.build((1, 2)),
        lambda op: op.set_parameters(op.context.ones(2)),
        lambda op: op.clear_gradients(),
        lambda op: op.freeze(),
    ],
)
def test_replay_raises_once_an_op_was_rebuilt_or_rebound(ctx, norm, change):
    x, y = ctx.ones((1, 2)), ctx.zeros((1, 2))
    graph = ctx.capture(lambda: norm.forward(x, y))
    outer = ctx.capture(graph.replay)
    change(norm)
    for stale in (graph, outer):
        with pytest.raises(RuntimeError, match="RmsNormOp was rebuilt or rebound"):
            stale.replay()
    assert not y.numpy().any()


def test_replay_raises_only_while_an_op_is_in_another_mode(ctx, norm):
    x, y = ctx.ones((1, 2)), ctx.zeros((1, 2))
    graph = ctx.capture(lambda: norm.forward(x, y))
    norm.set_training_mode(TrainingMode.EVAL)
    with pytest.raises(RuntimeError, match=r"captured in TrainingMode\.NORMAL"):
        graph.replay()
    norm.set_training_mode(TrainingMode.NORMAL)
    graph.replay()
    assert y.numpy().all()


def test_an_empty_capture(ctx):
    graph = ctx.capture(lambda: None)
    graph.replay()
    assert repr(graph) == f"Graph(0 launches on {ctx.device})"


def test_forward_and_backward_as_two_graphs(ctx, norm):
    x, other, y = ctx.ones((1, 2)), ctx.ones((1, 2)), ctx.ones((1, 2))
    forward = ctx.capture(lambda: norm.forward(x, y))
    backward = ctx.capture(lambda: norm.backward(x, y, None))
    with pytest.raises(RuntimeError, match="there was no forward"):
        backward.replay()
    forward.replay()
    backward.replay()
    norm.forward(other, y)
    with pytest.raises(RuntimeError, match="had other inputs"):
        backward.replay()
    assert norm.gradient("weight").numpy().tolist() == [1, 1]


def test_binding_the_same_tensors_again_keeps_a_graph(ctx, norm):
    x, y = ctx.ones((1, 2)), ctx.zeros((1, 2))
    graph = ctx.capture(lambda: norm.forward(x, y))
    norm.set_parameters(norm.parameter("weight")[:])
    graph.replay()
    assert y.numpy().tolist() == [[1, 1]]


def test_an_op_follows_the_ops_that_its_hooks_call(ctx, norm):
    base = CpuOperation if str(ctx.device) == "cpu" else CudaOperation

    class Outer(mila.UnaryOperation, base):
        def reference(self, inputs, parameters):
            return inputs[0]

        def _forward(self, input, output, state):
            norm.forward(input, output)

        def _backward(self, input, output_grad, input_grad, state):
            norm.backward(input, output_grad, input_grad)

    outer, x, y, dx = Outer(ctx, None), ctx.ones((1, 2)), ctx.zeros((1, 2)), ctx.zeros((1, 2))
    assert outer.operation_type == "Outer"
    outer.build(x.shape)
    outer.forward(x, y)
    outer.backward(x, y, dx)
    norm.set_parameters(ctx.tensor([2.0, 3.0]))
    outer.forward(x, y)
    assert y.numpy().tolist() == [[2, 3]]
    outer.backward(x, y, dx)
    outer.forward(ctx.ones((1, 2)), y)
    with pytest.raises(RuntimeError, match="had other inputs"):
        outer.backward(x, y, dx)


def test_a_cpu_capture_takes_any_cpu_tensor(cpu):
    first, second = (mila.CpuExecutionContext().zeros(2) for _ in range(2))
    cpu.capture(lambda: (first.fill(3), second.copy_from(first))).replay()
    assert second.numpy().tolist() == [3, 3]


def test_what_holds_addresses_cannot_be_copied(ctx, norm):
    for value in (ctx.ones(2), norm):
        for duplicate in (copy.copy, copy.deepcopy, pickle.dumps):
            with pytest.raises(TypeError, match="cannot be pickled"):
                duplicate(value)
