"""A process's endpoint: it knows its peers' addresses, and makes and keeps its groups."""

import hashlib
import math
import os
import threading
import time
from collections import Counter
from collections.abc import Callable, Collection, Hashable, Mapping

import torch

from onemesh import devices
from onemesh.collectives.calibration.file import Calibration
from onemesh.comm.address import Address, machine_id
from onemesh.comm.communicator import Communicator
from onemesh.comm.failure import LOST, CommError, Failure
from onemesh.comm.lowering.planner import Planner
from onemesh.comm.settings import complete
from onemesh.comm.transport import Members, Transport
from onemesh.comm.transports.cpu import CPU, CpuTransport
from onemesh.comm.transports.mailbox import Mailbox
from onemesh.comm.transports.multi_host import MultiHostTransport
from onemesh.comm.transports.nccl import NcclTransport
from onemesh.comm.transports.segments import SegmentServer, fetch_segment, is_served
from onemesh.comm.transports.tcp import Network
from onemesh.topology.detect import host_name, rack_id
from onemesh.topology.model import Topology

_Key = tuple[tuple[int, ...], torch.device, Hashable, bool]


class Endpoint:
    """Make it after any fork: it has threads.

    `bind` is the IP address at which other hosts reach this one; without it no TCP port is opened.
    `topology` and `calibration` default to the files in ONEMESH_TOPOLOGY and ONEMESH_CALIBRATION, and
    must be the same for all peers. `noun` is what errors call a peer.
    """

    def __init__(
        self,
        worker_id: int,
        *,
        bind: str | None = None,
        topology: Topology | None = None,
        calibration: Calibration | None = None,
        noun: str = "worker",
    ) -> None:
        self.worker_id = worker_id
        self.timeout = math.inf  # for a silent member: when a group is made, and in calls under a Watchdog
        # For a user that checks no `Work.check`: called before a GPU's call is aborted that a stream has waited for.
        self.on_bad_result: Callable[[CommError], None] | None = None
        self._settings = complete(topology, calibration)
        self._noun = noun
        self._mailbox = None if bind is None else Mailbox(bind)
        self._segments = SegmentServer()
        reach = () if self._mailbox is None else (self._mailbox.address, self._mailbox.secret)
        self.address = Address(host_name(), rack_id(), machine_id(), self._segments.name, *reach)
        self._peers = {worker_id: self.address}
        self._groups: dict[_Key, tuple[Communicator, Transport]] = {}
        self._times_made: Counter[bytes] = Counter()
        self._lost: set[int] = set()
        self._sent_by_dropped = 0
        self._lock = threading.Lock()
        self._making = threading.Lock()

    @property
    def bytes_sent(self) -> int:
        """Tensor bytes that this process has sent to others."""
        return self.bytes_sent_without(())

    def bytes_sent_without(self, tags: Collection[Hashable]) -> int:
        with self._lock:
            counted = (transport for key, (_, transport) in self._groups.items() if key[2] not in tags)
            return self._sent_by_dropped + sum(transport.bytes_sent for transport in counted)

    def add_peers(self, addresses: Mapping[int, Address]) -> None:
        self._peers = {**self._peers, **addresses}

    def group(
        self, workers: tuple[int, ...], device: torch.device = CPU, tag: Hashable = 0, checked: bool = False
    ) -> Communicator:
        """The group of these workers, in this order. It does not wait for the others to ask for it too.

        Groups that differ in `tag` (numbers, strings or tuples of them) are independent. In a `checked`
        one, ranks that disagree on a collective all get an error that names them, and the group lives on.
        """
        kind = devices.get(device)
        if not kind.is_host and not kind.is_started() and not kind.count():
            raise CommError(f"A group on {device} was asked for, but torch sees no GPU in this process.")
        device = kind.current() if kind.is_host or kind.where.index is None else kind.where
        key = (tuple(workers), device, tag, checked)
        if (known := self._groups.get(key)) is not None:
            return known[0]
        with self._making:
            if key not in self._groups:
                transport = self._connect(*key)
                with self._lock:
                    self._groups[key] = (Communicator(transport), transport)
                    lost = self._lost.intersection(workers)
                for worker in lost:
                    transport.fail(Failure(LOST, workers.index(worker)))
            return self._groups[key][0]

    def groups_of(self, workers: tuple[int, ...], tag: Hashable) -> list[Communicator]:
        """Those that have been made, on any device."""
        with self._lock:
            return [comm for key, (comm, _) in self._groups.items() if (key[0], key[2]) == (workers, tag)]

    def drop(self, communicator: Communicator, grace: float = 0.0) -> None:
        """Forget a group. Once all its members have, asking for it again makes a new one."""
        with self._lock:
            found = [key for key, (known, _) in self._groups.items() if known is communicator]
            dropped = [self._groups.pop(key)[1] for key in found]
            self._sent_by_dropped += sum(transport.bytes_sent for transport in dropped)
        for transport in dropped:
            transport.close(grace)

    def mark_lost(self, worker_id: int) -> None:
        """Make present and later waits on groups with that worker raise CommError. From any thread."""
        with self._lock:
            self._lost.add(worker_id)
        for transport in self.transports():
            if worker_id in transport.members.workers:
                transport.fail(Failure(LOST, transport.members.workers.index(worker_id)))

    def transports(self) -> list[Transport]:
        with self._lock:
            return [transport for _, transport in self._groups.values()]

    def is_alive(self, worker_id: int) -> bool:
        """Whether that process still has its endpoint. A frozen one has."""
        peer = self._peers[worker_id]
        if peer.machine == self.address.machine:
            return is_served(peer.segments)
        return self._mailbox is not None and self._mailbox.reachable(peer)

    def close(self, grace: float = 0.0) -> None:
        """Drop all groups, giving what was sent up to `grace` seconds to reach members that are behind."""
        deadline = time.monotonic() + grace
        unused = {_digest(*key) for key, (_, transport) in self._groups.items() if not transport.bytes_sent}
        self._segments.linger(0.0 if self._lost else grace, unused)
        for communicator, _ in list(self._groups.values()):
            self.drop(communicator, max(0.0, deadline - time.monotonic()))
        self._segments.close()
        if self._mailbox is not None:
            self._mailbox.close()

    def _connect(
        self, workers: tuple[int, ...], device: torch.device, tag: Hashable, checked: bool
    ) -> Transport:
        if self.worker_id not in workers or len(set(workers)) != len(workers):
            raise ValueError(
                f"Worker {self.worker_id} cannot join {workers}: a group names each member once."
            )
        if unknown := [worker for worker in workers if worker not in self._peers]:
            raise ValueError(f"Workers {unknown} have no address: give them to add_peers first.")
        members = Members(workers, workers.index(self.worker_id), self._noun)
        addresses = [self._peers[worker] for worker in workers]
        planner = Planner(members.rank, addresses, self._settings)
        key = _digest(workers, device, tag, checked)
        if devices.get(device).is_host:
            return self._connect_cpu(members, addresses, planner, key, checked)
        if len(workers) > 1 and not torch.distributed.is_nccl_available():
            raise CommError("GPU groups need NCCL or RCCL, and this build of torch has neither.")
        side = self._connect_cpu(members, addresses, planner, key, False)
        return NcclTransport(side, device, addresses, checked, on_bad_result=self.on_bad_result)

    def _connect_cpu(
        self, members: Members, addresses: list[Address], planner: Planner, key: bytes, checked: bool
    ) -> CpuTransport:
        networked = all(address.mailbox for address in addresses)
        own = self.address
        local = [
            rank
            for rank, address in enumerate(addresses)
            if address.machine == own.machine and (address.host == own.host or not networked)
        ]
        if len(local) < len(addresses) and not networked:
            raise ValueError(f"Workers {members.workers} span machines, so each one's Endpoint needs `bind`.")
        segment = self._segment(members.workers, members.workers[local[0]], key, len(local))
        oversubscribed = sum(peer.machine == own.machine for peer in self._peers.values()) > _cores()
        if len(local) == len(addresses) or self._mailbox is None:
            return CpuTransport(members, planner, checked, local, segment, oversubscribed)
        self._times_made[key] += 1
        group_id = hashlib.sha256(b"%s%d" % (key, self._times_made[key])).digest()
        network = Network(self._mailbox, group_id, addresses, members.rank)
        return MultiHostTransport(members, planner, checked, local, segment, network)

    def _segment(self, workers: tuple[int, ...], first: int, key: bytes, local_size: int) -> int:
        if first == self.worker_id:
            return self._segments.take(key, self.worker_id, local_size)
        deadline = time.monotonic() + self.timeout

        def give_up() -> bool:
            return not self._lost.isdisjoint(workers) or time.monotonic() > deadline

        segment = fetch_segment(self._peers[first].segments, key, self.worker_id, local_size, give_up)
        if segment is not None:
            return segment
        if self._lost.isdisjoint(workers):
            self.mark_lost(first)
        return os.memfd_create("onemesh")  # the group has already failed


def _digest(workers: tuple[int, ...], device: torch.device, tag: Hashable, checked: bool) -> bytes:
    """A group's name, the same on all its members."""
    return hashlib.sha256(repr((workers, device.type, tag, checked)).encode()).digest()


def _cores() -> int:
    """Those of the whole job: a worker that is pinned to its share has a parent that is not."""
    try:
        return len(os.sched_getaffinity(0) | os.sched_getaffinity(os.getppid()))
    except OSError:
        return len(os.sched_getaffinity(0))
