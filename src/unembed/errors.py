"""The errors this package raises on purpose. Each message gives the cause and the remedy."""

from typing import Any


class UnembedError(Exception):
    """Something failed while running."""

    status = 1
    # If it is a row's result, as for any other:
    row: int | None = None
    fields: dict[str, Any] | None = None


class NotFinite(UnembedError):
    """The model's logits hold NaN or infinity."""


class KernelsUnavailable(UnembedError):
    """The kernels can't run here, though torch may."""


class InputError(UnembedError, ValueError):
    """A prompt, setting or name can't be used as given."""

    status = 2


class SettingError(InputError):
    """The message names settings between backticks, so that the command line can spell them as its options."""


class PromptTooLong(SettingError):
    """It doesn't fit the model's context."""


class NotOnDisk(InputError):
    """A model of the Hub's hasn't been downloaded."""


class CheckpointError(InputError):
    """A model's files are damaged, or describe something that isn't implemented."""


class MissingPart(CheckpointError, SettingError):
    """A setting can supply what the files lack."""
