"""What Numba lacks and the kernels need: records, portable vectors, half precision and a safe disk cache."""
