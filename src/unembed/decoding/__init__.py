"""From logits to generated text."""
