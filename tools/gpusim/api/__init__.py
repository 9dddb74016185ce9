"""Stand-ins for the CUDA libraries, and the means of putting them under CuPy."""
