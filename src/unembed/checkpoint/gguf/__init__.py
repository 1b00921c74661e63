"""Read llama.cpp's GGUF files into the same Spec and tensors as a safetensors checkpoint."""
