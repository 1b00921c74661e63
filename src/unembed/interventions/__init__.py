"""Interventions, which turn the settings `ablate`, `replace` and `steer` into edits of the model's activations."""
