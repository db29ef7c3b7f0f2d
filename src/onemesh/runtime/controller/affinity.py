"""Shares a host's cores and GPUs among its workers."""

from collections import Counter
from collections.abc import Mapping, Sequence
from fractions import Fraction
from typing import TYPE_CHECKING, NamedTuple

from onemesh.runtime.protocol.commands import Cores
from onemesh.topology.machine import Machine

if TYPE_CHECKING:  # Workers are started before torch is imported.
    from onemesh.devices.device import Card


class Affinity(NamedTuple):
    gpu: int  # as this worker's torch counts them
    uuid: str
    cpus: frozenset[int]


def thread_counts(cores: Mapping[int, Cores], hosts: Mapping[int, str]) -> dict[int, int]:
    """Each core is split among the workers that may run on it, and each host's quota among all of its own."""
    users = Counter((own.kernel, cpu) for own in cores.values() for cpu in own.cpus)
    neighbours = Counter(hosts.values())
    counts = {}
    for worker, own in cores.items():
        share = sum(Fraction(1, users[own.kernel, cpu]) for cpu in own.cpus)
        counts[worker] = max(1, int(min(share, own.quota / neighbours[hosts[worker]], own.most_threads)))
    return counts


def choose_affinity(
    cards: Sequence["Card"], machine: Machine, cpus: frozenset[int], taken: Counter[str]
) -> Affinity:
    """The least used card, and of those the next along the host's ring of links, with the cores near it."""
    gpus = machine.gpus or ()
    numbers = {gpus[number].name: number for number in machine.gpu_order()}
    ring = {bus: place for place, bus in enumerate(numbers)}
    index = min(range(len(cards)), key=lambda i: (taken[cards[i].uuid], ring.get(cards[i].bus, len(ring))))
    if (number := numbers.get(cards[index].bus)) is not None:
        for device in filter(None, (gpus[number], machine.nearest_nic(number))):
            cpus = cpus.intersection(device.cpus) or cpus
    return Affinity(index, cards[index].uuid, cpus)
