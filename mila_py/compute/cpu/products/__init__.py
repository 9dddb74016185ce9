"""Matrix products on the CPU, in any storage type, summed in FP32 and rounded once.

`plan` picks a product's kernels and launches them from an op's hook. A few rows take `few_rows`,
more take `unshared`, and many take `gemm`.
"""
