"""Speculative decoding, which proposes several tokens for the model to verify in one forward pass."""
