"""The errors this package raises on purpose. Each message gives the cause and the remedy."""


class UnembedError(Exception):
    """Something failed while running."""

    status = 1


class InputError(UnembedError, ValueError):
    """A prompt, setting or name can't be used as given."""

    status = 2


class CheckpointError(InputError):
    """A model's files are damaged, or describe something that isn't implemented."""
