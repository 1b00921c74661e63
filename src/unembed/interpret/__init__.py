"""Interpretability: the logit lens, direct logit attribution, attention patterns and activation patching."""
