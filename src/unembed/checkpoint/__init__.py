"""Find a model's files, and read them into a Spec and a table of stored tensors."""
