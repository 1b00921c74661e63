"""Parses --steer and --replace, and reads the files of activations that they name."""

from pathlib import Path

import numpy as np
import safetensors

from unembed.arrays import Floats
from unembed.checkpoint.numpy_arrays import read_arrays
from unembed.errors import InputError
from unembed.interventions.sites import canonical_head_name

_MAX_FILE_BYTES = 1 << 30


def _tensor_for(site: str, path: Path) -> Floats:
    """Return the file's only tensor, or the one that --save wrote for this site, with or without its position."""
    tensors = dict(read_arrays(path))
    saved = {canonical_head_name(name.removeprefix("site.")): name for name in tensors if name.startswith("site.")}
    wanted = canonical_head_name(site)
    if name := saved.get(wanted) or saved.get(wanted.partition("@")[0]):
        tensors = {name: tensors[name]}
    if len(tensors) != 1:
        names = ", ".join(sorted(tensors)[:4])
        raise InputError(f"{path} must hold one tensor, or one called site.{site}, but has {len(tensors)} ({names}).")
    [values] = tensors.values()
    if values is None:
        raise InputError(f"{path} doesn't hold floats. Save it as float32.")
    return values


def _read(site: str, name: str) -> Floats:
    path = Path(name).expanduser()
    suffix = path.suffix.lower()
    if suffix not in (".npy", ".safetensors"):
        raise InputError(f"A vector must be in a .npy or .safetensors file, not {name!r}. Pickles are never loaded.")
    try:
        if path.stat().st_size > _MAX_FILE_BYTES:
            raise InputError(f"{path} is over the limit of 1 GiB for a site's values.")
        values = _tensor_for(site, path) if suffix == ".safetensors" else np.load(path, "r", allow_pickle=False)
        return np.asarray(values).astype(np.float64, casting="same_kind")
    except OSError as error:
        raise InputError(f"Can't read {path}: {error.strerror}.") from error
    except InputError:
        raise
    except (ValueError, TypeError, EOFError, safetensors.SafetensorError) as error:
        raise InputError(f"{path} is not a {suffix} file of plain numbers. Save it again.") from error


def _as_rows(values: Floats) -> Floats:
    """Drop the dimensions of size 1, except the last of a matrix, which is the width of a single neuron."""
    return values if values.ndim == 2 else np.atleast_2d(values.squeeze())


def _scale_of(text: str) -> float | None:
    try:
        return float(text) if abs(float(text)) < 1e30 else None
    except ValueError:
        return None


def steering_vectors(typed: list[str]) -> dict[str, Floats]:
    """Read the vector of each SITE:FILE:SCALE. Vectors for the same site are added up."""
    vectors: dict[str, Floats] = {}
    for text in typed:
        site, _, rest = text.partition(":")
        name, _, last = rest.rpartition(":")
        scale = _scale_of(last)
        if scale is None and rest.lower().endswith((".npy", ".safetensors")):
            name, scale = rest, 1.0
        if scale is None or not name:
            raise InputError(f"--steer takes SITE:FILE:SCALE, such as 6:happy.npy:4, not {text!r}.")
        vector = _as_rows(_read(site, name)) * scale
        if site in vectors and vectors[site].shape != vector.shape:
            raise InputError(f"--steer has arrays of different shapes for the site {site}.")
        vectors[site] = vectors.get(site, 0) + vector
    return vectors


def replacements(typed: list[str]) -> dict[str, Floats]:
    """Read the activations of each SITE:FILE."""
    values = {}
    for text in typed:
        site, _, name = text.partition(":")
        if not name:
            raise InputError(f"--replace takes SITE:FILE, such as 9.6:mean.npy, not {text!r}.")
        if site in values:
            raise InputError(f"--replace names the site {site} twice.")
        values[site] = _read(site, name)
    return values
