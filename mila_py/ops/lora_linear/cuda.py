"""Low-rank adapters on CUDA: cuBLAS products that add to their result in place."""

from collections.abc import Mapping

from mila_py.compute.cuda.cublas import Matrix
from mila_py.ops.linear.cuda import CudaLinearOp
from mila_py.ops.lora_linear.op import A, Columns, LoraLinearOp
from mila_py.tensor import Shape, Tensor


# Its `_forward` takes no `norm`, because the adapters read the norm's output too.
class CudaLoraLinearOp(LoraLinearOp, CudaLinearOp):  # type: ignore[misc]
    def _product_depths(self, input_shape: Shape) -> Mapping[str, int]:
        rows, inputs, outputs = self._sizes(input_shape)
        depths = {adapter.b: rows + inputs for adapter in self.config.adapters}
        return {**super()._product_depths(input_shape), A: rows + outputs, **depths}

    def _project(self, wide: Columns, factor: Tensor, narrow: Columns, scale: float) -> None:
        turned = Matrix(factor, narrow.width, wide.width).T
        self.context.cublas.gemm(_matrix(wide), turned, _matrix(narrow), alpha=scale)

    def _expand(self, narrow: Columns, factor: Tensor, wide: Columns, scale: float) -> None:
        right = Matrix(factor, narrow.width, wide.width)
        self.context.cublas.gemm(_matrix(narrow), right, _matrix(wide), alpha=scale, beta=1.0)

    def _accumulate(self, narrow: Columns, wide: Columns, gradient: Tensor, scale: float) -> None:
        sums = Matrix(gradient, narrow.width, wide.width)
        self.context.cublas.gemm(_matrix(narrow).T, _matrix(wide), sums, alpha=scale, beta=1.0)


def _matrix(columns: Columns) -> Matrix:
    return Matrix(columns.tensor, columns.rows, columns.width, columns.start, columns.total)
