"""The CPU fast path: the decoder traced once into a program that compiled kernels run."""
