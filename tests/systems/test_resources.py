import pytest

from unembed.systems.resources import format_bytes


@pytest.mark.parametrize(
    ("count", "shown"),
    [(0, "0 kB"), (999_400, "999 kB"), (269_060_552, "269 MB"), (999_600_000, "1.0 GB"), (3_422_777_952, "3.42 GB")],
)
def test_sizes_round_into_the_right_unit(count, shown):
    assert format_bytes(count) == shown
