"""Numba kernels. Imported only to compile them; runs load the machine code from the cache."""
