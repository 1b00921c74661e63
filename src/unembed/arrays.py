"""Names for the NumPy arrays that pass between layers."""

from typing import Any

import numpy as np

type Array = np.ndarray[Any, Any]
type Floats = np.ndarray[Any, np.dtype[np.floating[Any]]]
type Ints = np.ndarray[Any, np.dtype[np.integer[Any]]]
type Mask = np.ndarray[Any, np.dtype[np.bool_]]
