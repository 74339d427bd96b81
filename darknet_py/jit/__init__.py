"""Compiles plain Python kernels with Numba, caches their machine code, and runs them on one thread pool.

Only `compiler`, `lowering` and `product` import Numba, and only when the cache lacks a kernel.
"""
