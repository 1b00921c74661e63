"""The CPU backend, which traces the decoder once into a program that compiled kernels run.

A warm start imports neither torch nor Numba. The modules that need them run in the workers that building.py starts.
"""
