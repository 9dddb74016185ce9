"""The linear layer on the CPU."""

import functools
from collections.abc import Mapping, Sequence

from mila_py.compute import BuildContext, CpuOperation, State
from mila_py.ops.linear.op import LinearOp
from mila_py.tensor import Tensor


class CpuLinearOp(LinearOp, CpuOperation):
    def schedule_space(self) -> Mapping[str, Sequence[int]]:
        """The block of a product's second operand that stays in cache; 0 goes by the cache."""
        return {
            **super().schedule_space(),
            "block_depth": (0, 128, 256, 384, 768),
            "block_columns": (0, 64, 256, 576),
        }

    def _build(self, build: BuildContext) -> None:
        from mila_py.compute.cpu.products.plan import Products

        rows, inputs, outputs = self._sizes(build.shape)
        sizes = [(rows, outputs, inputs)]
        if self._trains:
            sizes += (rows, inputs, outputs), (outputs, inputs, rows)
        choices = (self._schedule[name] for name in ("chunks", "block_depth", "block_columns"))
        self._products = Products(self.context, *choices)
        take = functools.partial(self._scratch, "products")
        self._products.reserve(take, self.data_type.itemsize < 4, *sizes)
        if self._trains and self.config.has_bias:
            self._column_sums = self._scratch("column_sums", outputs)

    def _forward(self, input: Tensor, output: Tensor, state: State) -> None:
        rows, inputs, outputs = self._sizes(input.shape)
        weight, bias = self._parameters["weight"], self.parameter("bias")
        size = rows, outputs, inputs
        self._products.multiply(input, weight, output, size, transpose_b=True, bias=bias)

    def _backward(
        self, input: Tensor, output_grad: Tensor, input_grad: Tensor | None, state: State
    ) -> None:
        from mila_py.ops.linear import cpu_kernels

        rows, inputs, outputs = self._sizes(input.shape)
        multiply = self._products.multiply
        if input_grad is not None:
            multiply(output_grad, self._parameters["weight"], input_grad, (rows, inputs, outputs))
        if (dweight := self.gradient("weight")) is not None:
            size = outputs, inputs, rows
            multiply(output_grad, input, dweight, size, transpose_a=True, beta=1.0)
        if (dbias := self.gradient("bias")) is not None:
            self.context.kernel(cpu_kernels.add_column_sums).launch(
                self._chunks(output_grad.size), rows, output_grad, self._column_sums, dbias
            )
