"""A process's door to the others: it makes and keeps its groups."""

import hashlib
import os
import socket
import threading
from collections.abc import Hashable, Mapping
from dataclasses import dataclass

import torch

from onemesh.comm.communicator import Communicator
from onemesh.comm.cpu import CPU, CpuTransport
from onemesh.comm.failure import LOST
from onemesh.comm.planner import Planner
from onemesh.comm.segments import SegmentServer, fetch_segment
from onemesh.comm.transport import Members, Transport

_Key = tuple[tuple[int, ...], torch.device, Hashable, bool]


@dataclass(frozen=True)
class Address:
    host: str
    segments: str  # the name of its SegmentServer


class Endpoint:
    def __init__(self, worker_id: int) -> None:
        self.worker_id = worker_id
        self._segments = SegmentServer()
        self.address = Address(os.environ.get("ONEMESH_HOST") or socket.gethostname(), self._segments.name)
        self._peers = {worker_id: self.address}
        self._groups: dict[_Key, tuple[Communicator, Transport]] = {}
        self._lost: set[int] = set()
        self._sent_by_dropped = 0
        self._lock = threading.Lock()

    @property
    def bytes_sent(self) -> int:
        """Tensor bytes that this process has sent to others."""
        with self._lock:
            return self._sent_by_dropped + sum(transport.bytes_sent for _, transport in self._groups.values())

    def add_peers(self, addresses: Mapping[int, Address]) -> None:
        self._peers.update(addresses)

    def group(
        self, workers: tuple[int, ...], device: torch.device = CPU, tag: Hashable = 0, checked: bool = False
    ) -> Communicator:
        """The group of these workers, in this order. It does not wait for the others to ask for it too.

        Groups that differ in `tag` (numbers, strings or tuples of them) are independent. In a `checked`
        one, ranks that disagree on a collective all get an error that names them, and the group lives on.
        """
        key = (tuple(workers), torch.device(device), tag, checked)
        if (known := self._groups.get(key)) is not None:
            return known[0]
        transport = self._connect(*key)
        communicator = Communicator(transport)
        with self._lock:
            self._groups[key] = (communicator, transport)
            lost = self._lost.intersection(workers)
        for worker in lost:
            transport.fail(LOST, workers.index(worker))
        return communicator

    def drop(self, communicator: Communicator) -> None:
        """Forget a group. Once all its members have, asking for it again makes a new one."""
        with self._lock:
            found = [key for key, (known, _) in self._groups.items() if known is communicator]
            dropped = [self._groups.pop(key)[1] for key in found]
            self._sent_by_dropped += sum(transport.bytes_sent for transport in dropped)
        for transport in dropped:
            transport.close()

    def mark_lost(self, worker_id: int) -> None:
        """Make present and later waits on groups with that worker raise CommError. From any thread."""
        with self._lock:
            self._lost.add(worker_id)
            transports = [t for _, t in self._groups.values() if worker_id in t.members.workers]
        for transport in transports:
            transport.fail(LOST, transport.members.workers.index(worker_id))

    def close(self, linger: float = 0.0) -> None:
        """Drop all groups, after waiting up to `linger` seconds for members that have yet to join them."""
        self._segments.linger(0.0 if self._lost else linger)
        for communicator, _ in list(self._groups.values()):
            self.drop(communicator)
        self._segments.close()

    def _connect(
        self, workers: tuple[int, ...], device: torch.device, tag: Hashable, checked: bool
    ) -> Transport:
        if self.worker_id not in workers or len(set(workers)) != len(workers):
            raise ValueError(
                f"Worker {self.worker_id} cannot join {workers}: a group names each member once."
            )
        if unknown := [worker for worker in workers if worker not in self._peers]:
            raise ValueError(f"Workers {unknown} have no address: give them to add_peers first.")
        members = Members(workers, workers.index(self.worker_id), "worker")
        key = hashlib.sha256(repr((workers, device.type, tag, checked)).encode()).digest()
        local = range(len(workers))
        if members.rank == 0:
            segment = self._segments.take(key, self.worker_id, len(local))
        else:
            server = self._peers[workers[0]].segments
            fetched = fetch_segment(
                server, key, self.worker_id, len(local), lambda: not self._lost.isdisjoint(workers)
            )
            if fetched is None:
                if self._lost.isdisjoint(workers):
                    self.mark_lost(workers[0])
                fetched = os.memfd_create("onemesh")  # the group is born failed
            segment = fetched
        crowded = len(self._peers) > (os.cpu_count() or 1)
        return CpuTransport(members, Planner(members.rank, len(workers)), checked, local, segment, crowded)
