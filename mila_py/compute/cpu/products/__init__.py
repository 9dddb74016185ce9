"""Matrix products on the CPU, in any storage type, summed in FP32 and rounded once.

`plan` launches them from an op's hook, and `gemm` runs one inside a kernel.
"""
