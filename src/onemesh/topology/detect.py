"""Finds this host's name, rack and memory, and its GPUs, NICs and NUMA nodes in sysfs and through NVML."""

import os
import re
import socket
from collections import Counter
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from onemesh.topology.cgroups import memory_limit
from onemesh.topology.machine import Device, Machine, parse_cpus
from onemesh.topology.model import LEVELS, Host, Topology, with_racks

_BUS_ID = re.compile(r"[0-9a-f]{4,8}:[0-9a-f]{2}:[0-9a-f]{2}\.[0-7]")
_GPU_VENDORS = ("0x10de", "0x1002")  # NVIDIA and AMD; a server's own display chip is neither
_KFD_XGMI = "11"
_MOST_NVLINKS = 36

Links = Counter[tuple[str, str | None]]  # by bus id; None is an NVSwitch


def detect_topology() -> Topology:
    """This host alone, in its rack if RACK_ID names one."""
    name = host_name()
    return with_racks(Topology({name: Host(machine=detect_machine())}), {name: rack_id()})


def host_name() -> str:
    """Slurm's name for a node is the one in its topology, and may not be the host's own."""
    return os.environ.get("ONEMESH_HOST") or os.environ.get("SLURMD_NODENAME") or socket.gethostname()


def rack_id() -> str | None:
    """With the switches above it, where those are known: see `with_racks`."""
    # Slurm gives each task "top.rack.node", with the pattern "switch.switch.node".
    pattern = os.environ.get("SLURM_TOPOLOGY_ADDR_PATTERN", "")
    depth = pattern.count(".") if pattern.endswith(".node") else 0
    switches = os.environ.get("SLURM_TOPOLOGY_ADDR", "").split(".")[:depth]
    return os.environ.get("RACK_ID") or LEVELS.join(filter(None, switches)) or None


def memory_bytes() -> int:
    return int(min(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"), memory_limit()))


def detect_machine(sysfs: Path = Path("/sys")) -> Machine:
    """GPUs are in the order of their bus ids, as in nvidia-smi."""
    pci = sysfs / "bus/pci/devices"
    buses = [
        path.name
        for path in sorted(pci.glob("*"))
        if _read(path / "vendor") in _GPU_VENDORS and _read(path / "class").startswith(("0x03", "0x12"))
    ]
    # In a container sysfs shows every GPU of the host, and NVML only those that may be used.
    buses, links = _nvml() or (buses, _xgmi(sysfs))
    index = {bus: i for i, bus in enumerate(buses)}
    return Machine(
        tuple(_device(bus, pci / bus) for bus in buses),
        _nics(sysfs),
        tuple(sorted(int(path.name[4:]) for path in sysfs.glob("devices/system/node/node[0-9]*"))),
        {
            (index[a], index[b]): count
            for (a, b), count in links.items()
            if a in index and b in index and index[a] < index[b]
        },
        {index[a]: count for (a, b), count in links.items() if b is None},
    )


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:  # for one, the speed of a link that is down
        return ""


def _device(name: str, path: Path) -> Device:
    path = path.resolve()
    numa = _read(path / "numa_node")
    bridges = tuple(part for part in path.parent.parts if _BUS_ID.fullmatch(part))
    # The last bridge is the device's own port. Without it, devices on one PCIe switch have equal paths.
    cpus = parse_cpus(_read(path / "local_cpulist"))
    return Device(name, int(numa) if numa.isdecimal() else None, cpus, bridges[:-1])


def _nics(sysfs: Path) -> tuple[Device, ...]:
    """One for each card. Its ports are functions of one PCI device, with an RDMA name, a netdev or both."""
    ports: dict[Path, tuple[str, float]] = {}
    for entry in [*sorted(sysfs.glob("class/infiniband/*")), *sorted(sysfs.glob("class/net/*"))]:
        if (entry / "device").exists():
            path = (entry / "device").resolve()
            function = next((p for p in [path, *path.parents] if _BUS_ID.fullmatch(p.name)), path)
            gigabits = sum(float(_read(rate).partition(" ")[0] or 0) for rate in entry.glob("ports/*/rate"))
            megabits = gigabits * 1000 or max(float(_read(entry / "speed") or 0), 0)
            ports.setdefault(function, (entry.name, megabits * 1e6 / 8))
    cards: dict[Path, Device] = {}
    for function, (name, speed) in ports.items():
        card = cards.setdefault(function.with_suffix(""), _device(name, function))
        cards[function.with_suffix("")] = replace(card, bandwidth=(card.bandwidth or 0) + speed or None)
    return tuple(cards.values())


def _nvml() -> tuple[list[str], Links] | None:
    import pynvml  # slow to import, and only needed here

    def bus(info: pynvml.nvmlPciInfo_t) -> str:
        return f"{info.domain:04x}:{info.bus:02x}:{info.device:02x}.0"

    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError:
        return None
    try:
        handles = [pynvml.nvmlDeviceGetHandleByIndex(i) for i in range(pynvml.nvmlDeviceGetCount())]
        buses = [bus(pynvml.nvmlDeviceGetPciInfo(handle)) for handle in handles]
        links: Links = Counter()
        for own, handle in zip(buses, handles):
            for link in range(_MOST_NVLINKS):
                with suppress(pynvml.NVMLError):  # the GPU has no such link
                    if not pynvml.nvmlDeviceGetNvLinkState(handle, link):
                        continue
                    kind = pynvml.nvmlDeviceGetNvLinkRemoteDeviceType(handle, link)
                    if kind == pynvml.NVML_NVLINK_DEVICE_TYPE_SWITCH:
                        links[own, None] += 1
                    else:
                        links[own, bus(pynvml.nvmlDeviceGetNvLinkRemotePciInfo(handle, link))] += 1
        return buses, links
    except pynvml.NVMLError:
        return None
    finally:
        pynvml.nvmlShutdown()


def _xgmi(sysfs: Path) -> Links:
    def properties(folder: Path) -> dict[str, str]:
        return dict(re.findall(r"(\w+) (\d+)", _read(folder / "properties")))

    buses = {}
    for node in sysfs.glob("class/kfd/kfd/topology/nodes/*"):
        values = properties(node)
        domain, place = int(values.get("domain", 0)), int(values.get("location_id", 0))
        buses[node.name] = f"{domain:04x}:{place >> 8:02x}:{place >> 3 & 31:02x}.{place & 7}"
    links = map(properties, sysfs.glob("class/kfd/kfd/topology/nodes/*/io_links/*"))
    return Counter((buses[x["node_from"]], buses[x["node_to"]]) for x in links if x.get("type") == _KFD_XGMI)
