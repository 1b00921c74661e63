"""The Numba kernels. Only the compiler imports them, and later runs load their machine code from the cache."""
