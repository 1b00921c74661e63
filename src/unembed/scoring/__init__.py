"""How likely a model finds a given text: log-probabilities, surprisal and comparisons of two models."""
