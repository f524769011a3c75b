"""Numba kernels for sequential passes on the CPU. Their callers check shapes and indices."""
