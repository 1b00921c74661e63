"""Decoding, which turns logits into generated text: logits processors, sampling, constraints and speculation."""
