"""The options with which commands describe a cluster or a mesh."""

import argparse
from dataclasses import dataclass

from onemesh.collectives.calibration.file import Calibration, calibration_file, load_calibration
from onemesh.collectives.schedules.group import MAX_RANKS, Group, locate
from onemesh.errors import InputError
from onemesh.topology.model import Topology, with_racks
from onemesh.topology.ordering import order_hosts
from onemesh.topology.readers import read_topology, topology_files


@dataclass(frozen=True)
class Cluster:
    group: Group
    calibration: Calibration
    described: bool  # by a file or an option, rather than assumed


def count(text: str) -> int:
    if not text.isdecimal() or len(text) > 9 or not int(text):
        raise argparse.ArgumentTypeError(f"{text[:20]!r} is not a whole number from 1 to 999,999,999")
    return int(text)


def mesh_sizes(text: str) -> dict[str, int]:
    entries = [entry.strip().partition("=") for entry in text.split(",")]
    if not all(size for _, _, size in entries) or len({name for name, _, _ in entries}) < len(entries):
        raise argparse.ArgumentTypeError(f"{text[:40]!r} is no mesh: write it as dp=2,tp=2")
    return {name: count(size) for name, _, size in entries}


def add_file_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--topology", action="append", metavar="FILE", help="may be repeated (default: ONEMESH_TOPOLOGY)")
    add("--calibration", metavar="FILE", help="from `onemesh calibrate` (default: ONEMESH_CALIBRATION)")


def add_cluster_options(parser: argparse.ArgumentParser) -> None:
    add_file_options(parser)
    add = parser.add_argument
    add("--hosts", type=count, metavar="N", help="the first N in ring order (default: all, or as calibrated)")
    add("--devices-per-host", type=count, metavar="N", help="default: its GPUs or slots, or as calibrated")


def read_files(arguments: argparse.Namespace) -> tuple[Topology, Calibration]:
    topology = read_topology(arguments.topology or topology_files())
    path = arguments.calibration or calibration_file()
    return topology, load_calibration(path) if path else Calibration()


def read_cluster(arguments: argparse.Namespace, otherwise: tuple[int, int]) -> Cluster:
    """`otherwise` is the number of hosts, and of devices in each, where nothing at all gives one."""
    topology, calibration = read_files(arguments)
    if not (topology.hosts or arguments.hosts):
        racks = {host: rack for s in calibration.samples for host, rack in zip(s.hosts, s.racks)}
        topology = with_racks(topology, racks)
    measured = calibration.largest_run()
    hosts, devices = (measured[0], measured[1] // measured[0]) if measured else (1, 1)
    described = any((measured, topology.hosts, topology.machine, arguments.hosts, arguments.devices_per_host))
    if not described:
        hosts, devices = otherwise
    hosts = arguments.hosts or len(topology.hosts) or hosts
    if topology.hosts and hosts > len(topology.hosts):
        raise InputError(f"--hosts is {hosts}, but the topology has only {len(topology.hosts)}")
    names = order_hosts(topology.hosts, topology)[:hosts]
    names = names or [f"host{i + 1}" for i in range(min(hosts, MAX_RANKS + 1))]
    counts = [arguments.devices_per_host or devices_of(topology, name) or devices for name in names]
    if sum(counts) > MAX_RANKS:
        raise InputError(f"{hosts:,} hosts with their devices are past the limit of {MAX_RANKS:,} ranks")
    group = locate([name for name, n in zip(names, counts) for _ in range(n)], topology)
    return Cluster(group, calibration, described)


def devices_of(topology: Topology, name: str) -> int | None:
    machine = topology.machine_of(name)
    if machine and machine.gpus:
        return len(machine.gpus)
    slots = topology.hosts[name].slots if name in topology.hosts else None
    if machine and "GPUs" in machine.differing and not slots:
        raise InputError("the files give hosts different numbers of GPUs: choose one with --devices-per-host")
    return slots
