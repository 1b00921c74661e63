"""The backend for NVIDIA GPUs: Triton kernels, replayed as CUDA graphs."""
