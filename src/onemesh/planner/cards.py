"""What the planner knows of a device: a small table of cards, which a user's file extends."""

import math
import os
from dataclasses import dataclass, replace

import yaml

from onemesh.errors import InputError
from onemesh.text_files import at, read_lines
from onemesh.topology.detect import memory_bytes
from onemesh.topology.units import parse_rate, parse_size

VERSION = 1  # of the file
_GIB = 1 << 30


@dataclass(frozen=True)
class Card:
    """Bytes, seconds, and rates a second. The defaults are shared by all GPUs: see `docs/planning.md`."""

    name: str
    memory: int
    flops: float  # of dense 16-bit products
    float32_flops: float
    bandwidth: float  # of its memory
    link: float  # the bus bandwidth of a collective within a host
    network: float  # a typical host's link, for each of its cards
    product_efficiency: float = 0.82  # the part of `flops` that a matrix product reaches
    attention_efficiency: float = 0.65  # and that attention reaches, on a very long sequence
    attention_ramp: float = 6000  # the length at which it reaches half of that
    memory_efficiency: float = 0.8
    launch: float = 65e-6  # the processor time that a worker needs to start a kernel or a move
    serial: float = 0.25  # of the shorter of its device's work and its launches, the part that is not hidden
    usable: float = 0.94  # the rest goes to the driver, NCCL and the allocator's holes
    device_type: str = "cuda"


_TABLE = (
    Card("v100-32gb", 32 * _GIB, 125e12, 15.7e12, 900e9, 120e9, 6.25e9),
    Card("a100-40gb", 40 * _GIB, 312e12, 19.5e12, 1555e9, 235e9, 12.5e9),
    Card("a100-80gb", 80 * _GIB, 312e12, 19.5e12, 2039e9, 235e9, 12.5e9),
    Card("l40s-48gb", 45 * _GIB, 362e12, 91.6e12, 864e9, 20e9, 6.25e9, product_efficiency=0.6),
    Card("h100-80gb", 80 * _GIB, 989e12, 67e12, 3350e9, 350e9, 50e9, product_efficiency=0.7),
    Card("h200-141gb", 140 * _GIB, 989e12, 67e12, 4800e9, 350e9, 50e9, product_efficiency=0.7),
    Card("b200-180gb", 179 * _GIB, 2250e12, 75e12, 7700e9, 700e9, 50e9, product_efficiency=0.65),
    Card("mi300x-192gb", 192 * _GIB, 1307e12, 163e12, 5300e9, 300e9, 50e9, product_efficiency=0.5),
)
CARDS = {card.name: card for card in _TABLE}
_RATES = ("bandwidth", "link", "network")
_TERAFLOPS = {"teraflops": "flops", "float32_teraflops": "float32_flops"}
_FRACTIONS = ("product_efficiency", "attention_efficiency", "memory_efficiency")


def card_named(device: str | os.PathLike[str], devices_per_host: int) -> Card:
    """A card of the table, or of a file. `cpu` is one core, with its share of this host's memory."""
    name = os.fspath(device)
    if name == "cpu":
        memory = memory_bytes() // devices_per_host
        core = Card("cpu", memory, 80e9, 80e9, 12e9, 8e9, 0.0, device_type="cpu")
        return replace(core, attention_ramp=0, launch=10e-6, serial=1)
    if name.lower() in CARDS:
        return CARDS[name.lower()]
    if not os.path.isfile(name):
        raise InputError(f"{name[:60]!r} is not a device or a file: choose from cpu, {', '.join(CARDS)}")
    with at(name):
        try:
            entries = yaml.safe_load("\n".join(read_lines(name)))
        except (yaml.YAMLError, RecursionError):
            entries = None
        if not isinstance(entries, dict) or "onemesh_device" not in entries:
            raise InputError(f"a device's file is YAML, and begins with `onemesh_device: {VERSION}`")
        if (version := entries.pop("onemesh_device")) != VERSION:
            raise InputError(f"version {version!r:.20} is not {VERSION}: upgrade onemesh")
        return _described(os.path.basename(name), entries)


def _described(name: str, entries: dict[object, object]) -> Card:
    if "like" not in entries:
        if missing := [key for key in ("memory", "teraflops", "bandwidth", "link") if key not in entries]:
            raise InputError(f"give {', '.join(missing)}, or a card that it is `like`")
        teraflops = _number("teraflops", entries["teraflops"], math.inf)
        card = Card(name, 0, 0, teraflops * 1e12 / 16, 0, 0, 12.5e9)
    elif (like := str(entries.pop("like")).lower()) in CARDS:
        card = replace(CARDS[like], name=name)
    else:
        raise InputError(f"`like` is {like[:40]!r}: choose from {', '.join(CARDS)}")
    fields: dict[str, float] = {}
    for key, value in entries.items():
        if key == "memory":
            fields[key] = _number(key, parse_size(str(value)), math.inf)
        elif key in _RATES:
            fields[str(key)] = parse_rate(str(value))
        elif key in _TERAFLOPS:
            fields[_TERAFLOPS[str(key)]] = _number(key, value, math.inf) * 1e12
        elif key in _FRACTIONS:
            fields[str(key)] = _number(key, value, 1)
        else:
            known = ", ".join(("like", "memory", *_TERAFLOPS, *_RATES, *_FRACTIONS))
            raise InputError(f"{key!r:.40} is not one of {known}")
    return replace(card, **fields)  # type: ignore[arg-type]


def _number(key: object, value: object, most: float) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 < value <= min(most, 1e30):
        raise InputError(f"{key} is {value!r:.20}, not a positive number" + " up to 1" * (most == 1))
    return value
