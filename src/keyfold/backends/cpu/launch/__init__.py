"""Host code: turns a plan into jobs for the kernels."""
