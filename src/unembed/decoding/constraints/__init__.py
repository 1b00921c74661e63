"""Constrained decoding, which masks the tokens that a choice, pattern, schema or grammar forbids."""
