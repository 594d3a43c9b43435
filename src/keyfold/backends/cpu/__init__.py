"""The CPU back end: Numba kernels over raw addresses."""
