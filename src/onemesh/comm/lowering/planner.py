"""Picks the schedule for a collective call, and takes one rank's share of it."""

from collections.abc import Sequence
from functools import partial

from onemesh.collectives.choice import choose
from onemesh.collectives.schedules.group import locate
from onemesh.collectives.schedules.schedule import Schedule
from onemesh.comm.address import Address
from onemesh.comm.lowering.actions import Leg, Lowered, lower
from onemesh.comm.request import Request
from onemesh.comm.settings import Settings
from onemesh.topology.model import with_racks


class Planner:
    def __init__(self, rank: int, addresses: Sequence[Address], settings: Settings) -> None:
        self.rank = rank
        self.algorithm = settings.algorithm
        self.hosts = tuple(address.host for address in addresses)
        self.racks = tuple(address.rack for address in addresses)
        self._pair_on_one_host = len(addresses) == 2 and len({(a.host, a.machine) for a in addresses}) == 1
        racks = {address.host: address.rack for address in addresses if address.rack}
        self._topology = with_racks(settings.topology, racks) if racks else settings.topology
        self._choose = partial(choose, topology=self._topology, calibration=settings.calibration)
        self._chosen: dict[tuple[object, ...], Schedule] = {}

    def ring(self) -> list[int]:
        """The ranks in the order that crosses the fewest switches."""
        return list(locate(self.hosts, self._topology).order.tolist())

    def schedule(self, collective: str, nbytes: int, root: int = 0, algorithm: str | None = None) -> Schedule:
        # Choosing takes milliseconds, so sizes within a factor of two share a choice.
        nbytes = 1 << (nbytes * 181 >> 8).bit_length()
        key = (collective, nbytes, root, algorithm)
        if key not in self._chosen:
            self._chosen[key] = self._choose(collective, self.hosts, nbytes, algorithm=algorithm, root=root)
        return self._chosen[key]

    def plan(self, request: Request, itemsize: int) -> Lowered:
        if request.count == 0 or len(self.hosts) == 1:
            return lower(request, self.rank, itemsize, [])
        nbytes = request.count * itemsize
        schedule = self.schedule(request.collective, nbytes, request.root or 0, request.algorithm)
        if self._pair_on_one_host and (request.collective, schedule.algorithm) == ("all_reduce", "direct"):
            # Both halves of "direct" at once: the same bytes in one latency, and one pass over memory.
            both = [Leg(1 - self.rank, 0, nbytes, sending, True) for sending in (True, False)]
            return lower(request, self.rank, itemsize, [both])
        at = [offset * itemsize for offset in schedule.offsets(request.counts or request.count)]
        rounds = [
            [
                Leg(transfer.peer, at[transfer.start], at[transfer.stop], sending, transfer.reduce)
                for sending, transfers in ((True, step.sends), (False, step.receives))
                for transfer in transfers
            ]
            for step in schedule.steps(self.rank)
        ]
        return lower(request, self.rank, itemsize, rounds)
