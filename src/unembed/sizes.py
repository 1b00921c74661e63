"""A number of bytes, as people write it."""

_UNITS = (("TB", 1e12), ("GB", 1e9), ("MB", 1e6), ("kB", 1e3))


def size(count: int) -> str:
    """To three figures, or two where rounding has reached the next unit."""
    rounded = float(f"{count:.3g}")
    unit, scale = next((pair for pair in _UNITS if rounded >= pair[1]), _UNITS[-1])
    return f"1.0 {unit}" if rounded == scale else f"{rounded / scale:g} {unit}"
