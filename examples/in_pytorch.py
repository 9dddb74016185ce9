"""RmsNormOp inside PyTorch's autograd, on PyTorch's own memory.

One norm serves two towers, so it is called twice before backward; each call keeps its statistics
in a state of its own. The run is compared with PyTorch's `rms_norm` at every step.

`--device cuda` has never been run: it needs a GPU and a CUDA build of PyTorch. It relies on
PyTorch using the default stream, with which a context's own stream stays in order.
"""

import argparse
from typing import Any

import torch
from torch.autograd.function import once_differentiable

import mila_py as mila
from mila_py.ops import RmsNormConfig, RmsNormOp

DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}
ROWS, WIDTH, EPSILON = 64, 256, 1e-5


def shared(op: RmsNormOp, tensor: torch.Tensor) -> mila.Tensor:
    """The same memory. PyTorch exports only what autograd does not track."""
    return op.context.wrap(tensor.detach())


class RmsNorm(torch.autograd.Function):
    """`RmsNorm.apply(op, x, weight)`, where `op` is built for at least as many rows as `x` has."""

    @staticmethod
    def forward(call: Any, op: RmsNormOp, x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        x = x.contiguous()  # Which copies only a strided tensor.
        y = torch.empty_like(x)
        call.op, call.state = op, op.new_state()
        call.save_for_backward(x, weight)
        op.set_parameters(shared(op, weight))
        op.forward(shared(op, x), shared(op, y), state=call.state)
        return y

    @staticmethod
    @once_differentiable
    def backward(call: Any, dy: torch.Tensor) -> tuple[None, torch.Tensor | None, torch.Tensor]:
        op, (x, weight) = call.op, call.saved_tensors
        dx = torch.empty_like(x) if call.needs_input_grad[1] else None
        dweight = torch.zeros_like(weight)  # The op adds to it, and autograd sums the calls.
        op.set_parameters(shared(op, weight))
        op.set_gradients(shared(op, dweight))
        input_grad = None if dx is None else shared(op, dx)
        op.backward(shared(op, x), shared(op, dy.contiguous()), input_grad, state=call.state)
        return None, dx, dweight


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="auto", help="cpu, cuda or cuda:N")
    parser.add_argument("--dtype", default="fp32", choices=DTYPES)
    parser.add_argument("--steps", type=int, default=50)
    options = parser.parse_args()
    if options.steps < 1:
        parser.error(f"--steps must be at least 1, got {options.steps}")
    if not torch.cuda.is_available():
        if options.device.startswith("cuda"):
            parser.error(f"--device {options.device}: PyTorch {torch.__version__} sees no GPU")
        options.device = options.device.replace("auto", "cpu")
    try:
        ctx = mila.create_context(options.device)
    except (ValueError, RuntimeError) as error:
        parser.error(str(error))
    op = RmsNormOp(ctx, RmsNormConfig(WIDTH, has_bias=False, epsilon=EPSILON), options.dtype)
    op.build((ROWS, WIDTH))  # Once: building again would void the states in flight.
    print(f"{op.name} in {options.dtype}, inside PyTorch {torch.__version__}")

    # The weight learns to mute the half of the features on which two views disagree.
    torch.manual_seed(0)
    views = torch.randn(2, ROWS, WIDTH, device=str(ctx.device)).to(DTYPES[options.dtype])
    views[1, :, ::2] = views[0, :, ::2]
    views.requires_grad_()
    weight = torch.ones(WIDTH, device=views.device, requires_grad=True)  # FP32 in every dtype.
    optimizer = torch.optim.Adam([weight], lr=0.02)

    def loss_of(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
        return (1 - torch.cosine_similarity(a.float(), b.float())).sum()

    for step in range(1, options.steps + 1):
        loss = loss_of(*(RmsNorm.apply(op, view, weight) for view in views))  # type: ignore[no-untyped-call]
        gradients = torch.autograd.grad(loss, (views, weight))
        theirs = loss_of(*torch.rms_norm(views.float(), [WIDTH], weight, EPSILON).to(views.dtype))
        pairs = zip(gradients, torch.autograd.grad(theirs, (views, weight)), strict=True)
        worst = max(float((got - wanted).abs().max() / wanted.abs().max()) for got, wanted in pairs)
        weight.grad = gradients[1]
        optimizer.step()
        if step in (1, options.steps) or step % 10 == 0:
            figures = f"loss {loss.item() / ROWS:.4f}, gradients within {worst:.1e} of PyTorch's"
            print(f"step {step}/{options.steps}: {figures}", flush=True)


if __name__ == "__main__":
    main()
