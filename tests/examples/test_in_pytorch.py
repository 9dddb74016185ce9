"""An op inside PyTorch's autograd, on the CPU."""

import re
import sys

import pytest

from mila_py.ops import RmsNormConfig, RmsNormOp
from mila_py.testing.tolerance import assert_close

torch = pytest.importorskip("torch")
from examples import in_pytorch  # noqa: E402


@pytest.fixture
def op(cpu):
    op = RmsNormOp(cpu, RmsNormConfig(24, has_bias=False))
    op.build((8, 24))
    return op


def test_two_calls_in_flight_have_pytorchs_gradients(op):
    def gradients(norm, dtype):
        torch.manual_seed(0)
        a, b, v, w = (torch.randn(s).to(dtype) for s in ((8, 24), (24, 3), (24,), (24,)))
        leaves = [tensor.requires_grad_() for tensor in (a, v, w)]
        # Other rows and weights, a strided input with no gradient, and a broadcast output_grad.
        loss = norm(a, v).sin().sum() + norm(5 * b.T, w).sum()
        return [gradient.numpy() for gradient in torch.autograd.grad(loss, leaves)]

    ours = gradients(lambda x, weight: in_pytorch.RmsNorm.apply(op, x, weight), torch.float32)
    theirs = gradients(lambda x, weight: torch.rms_norm(x, [24], weight, 1e-5), torch.float64)
    for found, expected in zip(ours, theirs, strict=True):
        assert_close(found, expected)


def test_the_op_works_on_pytorchs_own_memory(op, monkeypatch):
    addresses = []

    def watched(method):
        def call(*tensors, state):
            addresses.extend(tensor.address for tensor in tensors)
            method(*tensors, state=state)

        return call

    for name in ("forward", "backward"):
        monkeypatch.setattr(op, name, watched(getattr(op, name)))
    x, weight = torch.randn(8, 24, requires_grad=True), torch.ones(24, requires_grad=True)
    y, dy = in_pytorch.RmsNorm.apply(op, x, weight), torch.randn(8, 24)
    dx, dweight = torch.autograd.grad(y, (x, weight), dy)
    addresses += op.parameter("weight").address, op.gradient("weight").address
    assert addresses == [tensor.data_ptr() for tensor in (x, y, x, dy, dx, weight, dweight)]


@pytest.mark.parametrize(("dtype", "most"), [("fp32", 1e-5), ("bf16", 2**-7)])
def test_it_learns(monkeypatch, capsys, dtype, most):
    monkeypatch.setattr(sys, "argv", ["", "--device", "cpu", "--dtype", dtype, "--steps", "20"])
    in_pytorch.main()
    figures = re.findall(r"loss (\S+), gradients within (\S+)", capsys.readouterr().out)
    losses, errors = zip(*[map(float, pair) for pair in figures], strict=True)
    assert losses[-1] < losses[0] / 2 and max(errors) < most


def test_cuda_is_refused_where_pytorch_has_none(monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(sys, "argv", ["", "--device", "cuda"])
    with pytest.raises(SystemExit):
        in_pytorch.main()
    assert "sees no GPU" in capsys.readouterr().err
