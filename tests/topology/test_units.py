import pytest

from onemesh.errors import InputError
from onemesh.topology.units import (
    format_duration,
    format_rate,
    format_size,
    parse_duration,
    parse_rate,
    parse_size,
)


def test_quantities_are_read_as_people_write_them():
    assert list(map(parse_size, ["8", "64MiB", "1.5 GB", "4k", "1e3"])) == [
        8,
        64 << 20,
        1_500_000_000,
        4096,
        1000,
    ]
    assert list(map(parse_rate, ["400Mbit", "100Gb/s", "100 Gbps", "12.5GB/s"])) == [
        50e6,
        12.5e9,
        12.5e9,
        12.5e9,
    ]
    assert list(map(parse_duration, ["2s", "0.5ms", "5µs"])) == pytest.approx([2, 5e-4, 5e-6])


@pytest.mark.parametrize("parse", [parse_size, parse_rate, parse_duration])
@pytest.mark.parametrize("text", ["", "-1", "nan", "1,5MB", "3 apples"])
def test_anything_else_is_refused(parse, text):
    with pytest.raises(InputError, match="write it as"):
        parse(text)


def test_quantities_are_written_in_a_fitting_unit():
    assert (format_size(1536), format_rate(50e6)) == ("1.5 KiB", "400 Mb/s")
    assert list(map(format_duration, [2.5e-5, 0.25, 30970])) == ["25 us", "250 ms", "30,970 s"]
    assert format_duration(0.1 + 0.2 - 0.3) == "0 us"
