"""What a worker finds of its host's GPUs, for the controller to assign to workers."""

from typing import NamedTuple

from onemesh import devices
from onemesh.devices.device import Card
from onemesh.topology.detect import detect_machine
from onemesh.topology.machine import Machine


class Gpus(NamedTuple):
    cards: list[Card]  # those that this process may use, by torch's index
    machine: Machine
    missing_kernels: frozenset[str]


def gpus(device_type: str) -> Gpus:
    kind = devices.get(device_type)
    cards = [card for index in range(kind.count()) if (card := devices.get(f"{device_type}:{index}").card())]
    return Gpus(cards, detect_machine() if cards else Machine(), kind.missing_kernels())
