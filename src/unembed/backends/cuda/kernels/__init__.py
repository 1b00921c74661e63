"""Triton kernels, each beside the function that launches it. Activations are float32 matrices with one row a token."""
