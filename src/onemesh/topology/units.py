"""Sizes, rates and durations as people write them."""

import re

from onemesh.errors import InputError

_QUANTITY = re.compile(r"\s*([0-9]{1,20}(?:\.[0-9]{1,20})?(?:[eE][+-]?[0-9]{1,2})?)\s*(\S*)\s*")
_PREFIXES = {"": 0, "k": 1, "m": 2, "g": 3, "t": 4}
_SECONDS = {"s": 1.0, "ms": 1e-3, "us": 1e-6, "µs": 1e-6, "μs": 1e-6, "ns": 1e-9}


def _split(text: str) -> tuple[float, str]:
    found = _QUANTITY.fullmatch(text)
    return (float(found[1]), found[2]) if found else (0.0, "?")


def parse_size(text: str) -> int:
    """Bytes. MiB and a bare M are powers of 1024, as in nccl-tests; MB is a power of 1000."""
    number, unit = _split(text)
    if not (found := re.fullmatch(r"([kmgt]?)(ib|i|b|)", unit.lower())) or number > 1e18:
        raise InputError(f"{text[:40]!r} is not a size: write it as 4096, 64KiB or 1.5GB")
    return round(number * (1000 if found[2] == "b" else 1024) ** _PREFIXES[found[1]])


def parse_rate(text: str) -> float:
    """Bytes a second, from 400Mbit, 100Gb/s, 100Gbps or 12.5GB/s."""
    number, unit = _split(text)
    found = re.fullmatch(r"((?i:[kmgt]?))(?:((?i:bit(?:/s)?)|bps|b/s)|B/s)", unit)
    if not found or not number:
        raise InputError(f"{text[:40]!r} is not a link speed: write it as 400Mbit, 100Gb/s or 12.5GB/s")
    return number * 1000 ** _PREFIXES[found[1].lower()] / (8 if found[2] else 1)


def parse_duration(text: str) -> float:
    number, unit = _split(text)
    if unit.lower() not in _SECONDS:
        raise InputError(f"{text[:40]!r} is not a duration: write it as 5us or 0.2ms")
    return number * _SECONDS[unit.lower()]


def format_size(size: float) -> str:
    power = sum(size >= 1024**power for power in range(1, 5))
    return f"{size / 1024**power:.4g} {('B', 'KiB', 'MiB', 'GiB', 'TiB')[power]}"


def format_rate(rate: float) -> str:
    return f"{rate * 8e-9:.4g} Gb/s" if rate >= 1.25e8 else f"{rate * 8e-6:.4g} Mb/s"


def format_duration(seconds: float) -> str:
    if seconds >= 1000:
        return f"{seconds:,.0f} s"
    seconds = round(seconds, 9)  # A difference of two equal times is rounding noise.
    unit = "s" if seconds >= 1 else "ms" if seconds >= 1e-3 else "us"
    return f"{seconds / _SECONDS[unit]:.4g} {unit}"
