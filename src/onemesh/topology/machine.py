"""The inside of a host: NUMA nodes, PCIe switches, GPUs with their NVLinks or xGMI links, and NICs."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import reduce
from itertools import pairwise

MAX_DEVICES = 256

# How far apart two PCIe devices are, nearest first, in nvidia-smi's words.
PATHS = ("PIX", "PXB", "PHB", "NODE", "SYS")


@dataclass(frozen=True)
class Device:
    """A GPU or a NIC. `bridges` are the PCIe bridges above it, from the top. Bandwidth is bytes a second."""

    name: str
    numa: int | None = None
    cpus: tuple[int, ...] = ()
    bridges: tuple[str, ...] = ()
    bandwidth: float | None = None


@dataclass(frozen=True)
class Machine:
    """`gpus` and `nics` are None where the source does not say, or where hosts differ in them."""

    gpus: tuple[Device, ...] | None = None
    nics: tuple[Device, ...] | None = None
    numa_nodes: tuple[int, ...] = ()
    links: Mapping[tuple[int, int], int] = field(default_factory=dict)  # direct links of GPUs i < j
    switch_links: Mapping[int, int] = field(default_factory=dict)  # each GPU's links to NVSwitches, in all
    nic_paths: Mapping[tuple[int, int], str] = field(default_factory=dict)  # (GPU, NIC), where it is stated
    differing: tuple[str, ...] = ()  # "GPUs" or "NICs", if hosts have different numbers of them

    def nic_path(self, gpu: int, nic: int) -> str:
        if (gpu, nic) in self.nic_paths:
            return self.nic_paths[gpu, nic]
        one, other = (self.gpus or ())[gpu], (self.nics or ())[nic]
        if one.bridges and one.bridges == other.bridges:
            return "PIX"
        if one.bridges and one.bridges[:1] == other.bridges[:1]:
            return "PXB"
        return "NODE" if one.numa == other.numa else "SYS"

    def nearest_nic(self, gpu: int) -> Device | None:
        """The closest NIC, and of those the fastest. GPUs with the same choice of NICs spread over them."""
        if not self.nics:
            return None
        nics = self.nics

        def best(gpu: int) -> list[int]:
            costs = [(PATHS.index(self.nic_path(gpu, i)), -(n.bandwidth or 0)) for i, n in enumerate(nics)]
            least = min(costs)
            return [i for i, cost in enumerate(costs) if cost == least]

        mine = best(gpu)
        rivals = [other for other in range(len(self.gpus or ())) if best(other) == mine]
        return nics[mine[rivals.index(gpu) * len(mine) // len(rivals)]]

    def islands(self) -> list[list[int]]:
        """The sets of GPUs that reach each other without PCIe."""
        island = {gpu: {gpu} for gpu in range(len(self.gpus or ()))}
        switched = sorted(self.switch_links)
        for one, other in [*self.links, *pairwise(switched)]:
            joined = island[one] | island[other]
            island.update(dict.fromkeys(joined, joined))
        return [sorted(members) for gpu, members in island.items() if gpu == min(members)]

    def gpu_order(self) -> list[int]:
        """GPUs in an order in which neighbours have a direct link, where there is such a ring."""
        return [gpu for island in self.islands() for gpu in self._ring(island)]

    def _ring(self, island: list[int]) -> list[int]:
        def width(one: int, other: int) -> int:
            return self.links.get((min(one, other), max(one, other)), 0)

        paths = [island[:1]]
        for _ in range(2000):  # the search is exponential; real boards need a few dozen tries
            if not paths:
                break
            path = paths.pop()
            if len(path) == len(island) and width(path[0], path[-1]):
                return path
            options = [gpu for gpu in reversed(island) if gpu not in path and width(path[-1], gpu)]
            paths += [[*path, gpu] for gpu in sorted(options, key=lambda gpu: width(path[-1], gpu))]
        return island


def combine(machines: Sequence[Machine]) -> Machine:
    """Descriptions of one kind of host add up. Those that count its devices differently are of several."""
    gpus = {len(machine.gpus) for machine in machines if machine.gpus}
    nics = {len(machine.nics) for machine in machines if machine.nics}
    differing = {kind for machine in machines for kind in machine.differing}
    differing |= {kind for kind, counts in (("GPUs", gpus), ("NICs", nics)) if len(counts) > 1}
    if "GPUs" in differing:
        machines = [Machine(nics=machine.nics) for machine in machines]
    if "NICs" in differing:
        machines = [replace(machine, nics=None, nic_paths={}) for machine in machines]
    return replace(reduce(_overlay, machines), differing=tuple(sorted(differing)))


def _overlay(first: Machine, second: Machine) -> Machine:
    """The second wins where both speak."""
    gpus = second.gpus or first.gpus
    if first.gpus and second.gpus:
        gpus = tuple(
            replace(a, **{f.name: v for f in fields(b) if (v := getattr(b, f.name)) not in (None, ())})
            for a, b in zip(first.gpus, second.gpus)
        )
    with_nics = second if second.nics or first.nics is None else first
    with_links = second if second.links or second.switch_links else first
    numa = second.numa_nodes or first.numa_nodes
    return Machine(gpus, with_nics.nics, numa, with_links.links, with_links.switch_links, with_nics.nic_paths)


def parse_cpus(text: str) -> tuple[int, ...]:
    """The CPUs in a list such as 0-11,24-35. Anything else, such as N/A, is none."""
    cpus: set[int] = set()
    for part in text.strip().split(","):
        ends = part.split("-")
        if len(ends) > 2 or not all(end.isdecimal() and len(end) <= 4 for end in ends):
            return ()
        cpus.update(range(int(ends[0]), int(ends[-1]) + 1))
    return tuple(sorted(cpus))
