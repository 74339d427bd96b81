"""Numba kernels. Each file holds one family of kernels and the host code that divides their work."""
