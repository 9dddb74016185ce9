"""What can be read of the kernels' speed without a GPU. See docs/cuda.md."""
