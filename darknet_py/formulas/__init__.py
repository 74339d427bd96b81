"""Element-wise maths, written once.

A formula is straight-line Python over the operations in `maths`. It runs as it is on NumPy arrays, Numba
compiles it for SIMD vectors, and `backends/cuda/translator.py` renders it as a CUDA header.
"""
