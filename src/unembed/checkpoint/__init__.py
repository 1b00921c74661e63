"""Finding a model's files and reading them into one spec and one set of tensor names."""
