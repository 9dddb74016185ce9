"""An op of your own, with three parameters and a kernel for each device: checked, then trained.

Dynamic tanh, y = weight · tanh(alpha · x) + bias, takes the place of a norm and needs no
reduction over the row. docs/custom-ops.md explains each hook.
"""

import argparse
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

import mila_py as mila
from mila_py import Tensor, nn, ops, optim, testing
from mila_py.compute import Array, CpuOperation, CudaOperation, ParameterSpec, State, constant
from mila_py.compute.cpu import language as cpu
from mila_py.compute.cpu.language import LANES, Span, load, store

INITIAL = {"alpha": 0.5, "weight": 1.0, "bias": 0.0}


@dataclass(frozen=True)
class DynamicTanhConfig:
    """No settings: the width is the input's last axis."""


class DynamicTanhOp(mila.UnaryOperation[DynamicTanhConfig]):
    def parameter_specs(self, input_shape: tuple[int, ...] | None = None) -> list[ParameterSpec]:
        width = input_shape[-1] if input_shape else -1
        return [ParameterSpec(name, (width,), constant(value)) for name, value in INITIAL.items()]

    def reference(self, inputs: Sequence[Array], parameters: Mapping[str, Array]) -> Array:
        return parameters["weight"] * np.tanh(parameters["alpha"] * inputs[0]) + parameters["bias"]

    def _forward(self, x: Tensor, y: Tensor, state: State) -> None:
        self.launch("forward", x, *map(self.parameter, INITIAL), y)

    def _backward(self, x: Tensor, dy: Tensor, dx: Tensor | None, state: State) -> None:
        alpha, weight = self.parameter("alpha"), self.parameter("weight")
        self.launch("backward", x, alpha, weight, dy, dx, *map(self.gradient, INITIAL))

    def launch(self, name: str, x: Tensor, *tensors: Tensor | None) -> None:
        raise NotImplementedError


@cpu.cpu_kernel
def forward(
    chunk: int, chunks: int, rows: int, x: Span, alpha: Span, weight: Span, bias: Span, y: Span
) -> None:
    width = len(alpha)
    first, last = cpu.share(rows, chunk, chunks)
    for start in range(first * width, last * width, width):
        for i in range(0, width, LANES):
            n = width - i  # The last vector of a row may be only part of one.
            t = cpu.tanh(load(alpha, i, n) * load(x, start + i, n))
            store(y, start + i, n, load(weight, i, n) * t + load(bias, i, n))


@cpu.cpu_kernel
def backward(
    chunk: int, chunks: int, rows: int, x: Span, alpha: Span, weight: Span,
    dy: Span, dx: Span, dalpha: Span, dweight: Span, dbias: Span,
) -> None:  # fmt: skip
    width = len(alpha)
    first, last = cpu.share_vectors(width, chunk, chunks)  # A column's sums have one writer.
    for i in range(first, last, LANES):
        n = last - i
        a, w = load(alpha, i, n), load(weight, i, n)
        da = dw = db = cpu.splat(0)
        for at in range(i, rows * width, width):
            value, grad = load(x, at, n), load(dy, at, n)
            t = cpu.tanh(a * value)
            inner = grad * w * (1 - t * t)
            da, dw, db = da + inner * value, dw + grad * t, db + grad
            if dx:
                store(dx, at, n, inner * a)
        add_to(dalpha, i, n, da)
        add_to(dweight, i, n, dw)
        add_to(dbias, i, n, db)


@cpu.inline
def add_to(gradient: Span, i: int, n: int, value: cpu.Lanes) -> None:
    if gradient:  # Empty if its parameter is frozen.
        store(gradient, i, n, load(gradient, i, n) + value)


class CpuDynamicTanhOp(DynamicTanhOp, CpuOperation):
    def launch(self, name: str, x: Tensor, *tensors: Tensor | None) -> None:
        chunks = self.schedule["chunks"] or self.context.chunks(x.size)
        kernel = self.context.kernel(forward if name == "forward" else backward)
        kernel.launch(chunks, x.size // x.shape[-1], x, *tensors)


# A block takes 32 columns, and its blockDim.y warps share the rows.
KERNELS = """
#include "vectors.cuh"

template <class T>
__global__ void forward(i64 rows, i64 width, const T* x, const T* alpha, const T* weight,
                        const T* bias, T* y) {
    const i64 i = blockIdx.x * 32ll + threadIdx.x;
    if (i >= width) return;
    const float a = widen(alpha[i]), w = widen(weight[i]), b = widen(bias[i]);
    for (i64 at = threadIdx.y * width + i; at < rows * width; at += blockDim.y * width)
        y[at] = narrow<T>(w * tanhf(a * widen(x[at])) + b);
}

template <class T>
__global__ void backward(i64 rows, i64 width, const T* x, const T* alpha, const T* weight,
                         const T* dy, T* dx, float* dalpha, float* dweight, float* dbias) {
    __shared__ Vec<3> by_warp[16][32];
    const i64 i = blockIdx.x * 32ll + threadIdx.x;
    Vec<3> sums = 0.f;
    for (i64 at = threadIdx.y * width + i; i < width && at < rows * width;
         at += blockDim.y * width) {
        const float a = widen(alpha[i]), value = widen(x[at]), grad = widen(dy[at]);
        const float t = tanhf(a * value), inner = grad * widen(weight[i]) * (1 - t * t);
        sums += vec(inner * value, grad * t, grad);
        if (dx) dx[at] = narrow<T>(inner * a);
    }
    by_warp[threadIdx.y][threadIdx.x] = sums;
    __syncthreads();
    if (threadIdx.y > 0 || i >= width) return;
    // In a fixed order, where atomics would give other bits on every run.
    for (int warp = 1; warp < blockDim.y; ++warp) sums += by_warp[warp][threadIdx.x];
    if (dalpha) dalpha[i] += sums[0];
    if (dweight) dweight[i] += sums[1];
    if (dbias) dbias[i] += sums[2];
}
"""


class CudaDynamicTanhOp(DynamicTanhOp, CudaOperation):
    def schedule_space(self) -> Mapping[str, Sequence[int]]:
        return {"warps": (8, 4, 16)}

    def launch(self, name: str, x: Tensor, *tensors: Tensor | None) -> None:
        width, block = x.shape[-1], (32, self.schedule["warps"])
        kernel = self.context.kernel(KERNELS, name, self.data_type)
        kernel.launch(-(-width // 32), block, x.size // width, width, x, *tensors)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="auto", help="cpu, cuda or cuda:N")
    parser.add_argument("--dtype", default="fp32", choices=("fp32", "fp16", "bf16"))
    parser.add_argument("--steps", type=int, default=200)
    options = parser.parse_args()
    if options.steps < 1:
        parser.error(f"--steps must be at least 1, got {options.steps}")
    try:
        ctx, dtype = mila.create_context(options.device), options.dtype
    except (ValueError, RuntimeError) as error:
        parser.error(str(error))

    op = DynamicTanhOp(ctx, DynamicTanhConfig(), dtype)
    testing.check_op(op, (37, 67))
    print(f"{op.name} agrees with its reference, forward and backward")

    # Tell the inside of a circle from the outside, which no linear model can.
    points = np.random.default_rng(0).normal(size=(128, 2))
    x, labels = ctx.tensor(points, dtype), ctx.tensor(np.hypot(*points.T) > 1.2, "int32")
    up, head = (ops.LinearOp(ctx, ops.LinearConfig(*sizes), dtype) for sizes in ((2, 32), (32, 2)))
    model = nn.Sequential(up=up, tanh=op, head=head)
    model.build(x.shape)
    print(model)
    loss, grad = ctx.empty(()), ctx.empty((len(points), 2), dtype)
    criterion = ops.CrossEntropyOp(ctx, ops.CrossEntropyConfig(), dtype)
    criterion.build(grad.shape)
    optimizer = optim.AdamW(model.parameters(), learning_rate=0.05)
    for step in range(1, options.steps + 1):
        optimizer.zero_gradients()
        logits = model.forward(x)
        criterion.forward(logits, labels, loss)
        criterion.backward(logits, labels, 1.0, grad)
        model.backward(x, grad, input_grad=False)
        optimizer.step()
        if step in (1, options.steps) or step % 20 == 0:
            print(f"step {step}/{options.steps}: loss {loss.item():.5f}", flush=True)


if __name__ == "__main__":
    main()
