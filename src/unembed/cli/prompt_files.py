"""Reads the prompts of --mean-from."""

from pathlib import Path

from unembed.batch.inputs import BatchInputs
from unembed.batch.rows import RowReader
from unembed.errors import InputError


def prompts_in(path: Path) -> list[object]:
    """Read a file's prompts as a batch's are read: from its lines, or from its column or key `prompt` or `text`."""
    reader = RowReader(settings=(), column=None, template=None)
    prompts = []
    for located in BatchInputs([path]):
        try:
            prompts.append(reader.split(located.row).prompt)
        except InputError as error:
            raise InputError(f"Line {located.line} of {path}: {error}") from error
    if not prompts:
        raise InputError(f"{path} has no prompts to take a mean over.")
    return prompts
