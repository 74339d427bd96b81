"""The kernels in kernels/, compiled and launched through PyCUDA, which only `device` and `compiler` import."""
