"""The errors this package raises on purpose. Each message gives the cause and the remedy."""

from typing import Any


class UnembedError(Exception):
    """The base class of this package's errors, and itself a failure at run time."""

    status = 1
    # When a batch yields the error in a row's place, these identify the row.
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
    """A setting is invalid. The message puts settings in backticks, which the command line shows as options."""


class PromptTooLong(SettingError):
    """A prompt doesn't fit the model's context."""


class NotOnDisk(InputError):
    """A model from the Hub hasn't been downloaded."""


class CheckpointError(InputError):
    """A model's files are damaged, or describe something that isn't implemented."""


class MissingPart(CheckpointError, SettingError):
    """A model's files lack something, such as a tokenizer, that a setting can supply."""
