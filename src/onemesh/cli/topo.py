"""`onemesh topo`: shows a topology, and writes its hosts in ring order."""

import argparse
import json
from collections.abc import Iterator
from itertools import groupby
from pathlib import Path

from onemesh.cli.output_file import check_output
from onemesh.errors import InputError
from onemesh.topology.detect import detect_topology
from onemesh.topology.machine import Machine
from onemesh.topology.model import Topology
from onemesh.topology.ordering import order_hosts
from onemesh.topology.readers import read_topology
from onemesh.topology.readers.hostlist import compress
from onemesh.topology.units import format_rate


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("files", nargs="*", metavar="FILE", help="merged into one topology; with none, this host is shown")
    add("--hostfile", type=Path, metavar="OUT", help="write the hosts in ring order, for mpirun or srun")
    add("--json", action="store_true", help="print JSON")


def run(arguments: argparse.Namespace) -> None:
    topology = read_topology(arguments.files) if arguments.files else detect_topology()
    hosts = order_hosts(topology.hosts, topology)
    machine = topology.machine_of(hosts[0]) if hosts else topology.machine
    if arguments.hostfile:
        _write_hosts(arguments.hostfile, hosts, topology, arguments.files)
    if not arguments.json:
        print("\n".join([*_network(hosts, topology), *(_inside(machine) if machine else ())]) or "No hosts.")
        return
    machine = machine or Machine()
    nearest = [machine.nearest_nic(gpu) for gpu in range(len(machine.gpus or ()))]
    result = {
        "hosts": hosts,
        "gpus": None if machine.gpus is None else len(machine.gpus),
        "nics": None if machine.nics is None else len(machine.nics),
        "switches": len(topology.switches),
        "racks": {path[-1]: list(names) for path, names in groupby(hosts, topology.path) if path},
        "numa_nodes": len(machine.numa_nodes) or None,
        "gpu_islands": machine.islands(),
        "gpu_order": machine.gpu_order(),
        "nearest_nics": [nic and nic.name for nic in nearest],
    }
    print(json.dumps(result))


def _write_hosts(output: Path, hosts: list[str], topology: Topology, inputs: list[str]) -> None:
    if not hosts:
        raise InputError(f"{output}: the files name no hosts to write")
    check_output(output, inputs)
    slots = [topology.hosts[host].slots for host in hosts]
    output.write_text("".join(f"{h}\n" if n is None else f"{h} slots={n}\n" for h, n in zip(hosts, slots)))


def _network(hosts: list[str], topology: Topology) -> Iterator[str]:
    if hosts:
        yield f"Hosts: {len(hosts):,}. Switches: {len(topology.switches):,}. In ring order:"
    shown: set[str] = set()
    for path, members in groupby(hosts, topology.path):
        for depth, name in enumerate(path, 1):
            if name not in shown:
                speed = topology.switches[name].bandwidth
                uplink = f" (uplink {format_rate(speed)})" if speed and (depth > 1 or len(path) == 1) else ""
                yield "  " * depth + name + uplink
        shown.update(path)
        names = list(members)
        speed = topology.hosts[names[0]].bandwidth
        unplaced = " (under no switch)" if shown and not path else ""
        note = f" ({format_rate(speed)} each)" if speed else unplaced
        yield "  " * (len(path) + 1) + compress(names) + note


def _inside(machine: Machine) -> Iterator[str]:
    counts = {"NUMA nodes": machine.numa_nodes or None, "GPUs": machine.gpus, "NICs": machine.nics}
    stated = {kind: "not stated" if found is None else str(len(found)) for kind, found in counts.items()}
    stated |= dict.fromkeys(machine.differing, "the hosts differ")
    yield "In a host: " + " ".join(f"{kind}: {count}." for kind, count in stated.items())
    for index, gpu in enumerate(machine.gpus or ()):
        facts = [] if gpu.numa is None else [f"NUMA node {gpu.numa}"]
        if index in machine.switch_links:
            facts.append(f"{machine.switch_links[index]} links to NVSwitches")
        peers = [f"{sum(pair) - index} (x{n})" for pair, n in sorted(machine.links.items()) if index in pair]
        if peers:
            facts.append(f"linked to GPU {', '.join(peers)}")
        if nic := machine.nearest_nic(index):
            facts.append(f"nearest NIC {nic.name}")
        yield f"  GPU {index}: {'; '.join(facts) or 'on PCIe'}"
    if machine.links:
        yield f"  GPUs in ring order: {','.join(map(str, machine.gpu_order()))}"
    for nic in machine.nics or ():
        yield f"  NIC {nic.name}" + (f": {format_rate(nic.bandwidth)}" if nic.bandwidth else "")
