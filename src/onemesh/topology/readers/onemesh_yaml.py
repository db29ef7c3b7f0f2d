"""Our own format: switches as in Slurm, with the speed and latency of each link."""

import re
from collections.abc import Mapping

import yaml

from onemesh.errors import InputError
from onemesh.topology.model import Topology
from onemesh.topology.readers.hostlist import Expander
from onemesh.topology.readers.switches import Switch, build_tree
from onemesh.topology.readers.yaml_tree import line, mapping, name, names, parse, scalar, sequence
from onemesh.topology.units import parse_duration, parse_rate

SIGNATURE = re.compile(r"""(?i)\bonemesh_topology["']?\s*:""")

_LINK_KEYS = ["uplink", "uplink_latency", "host_link", "host_link_latency"]


def read(lines: list[str]) -> Topology:
    root = parse(lines)
    version = mapping(root, ["onemesh_topology"], None)["onemesh_topology"]
    if name(version) != "1":
        raise InputError(f"line {line(version)}: version {name(version)[:20]} is not 1: upgrade onemesh")
    top = mapping(root, ["onemesh_topology", "switches"], _LINK_KEYS)
    expand = Expander()
    switches = []
    for node in sequence(top["switches"]):
        item = mapping(node, ["name"], ["hosts", "switches", *_LINK_KEYS])
        hosts, children = names(item.get("hosts"), expand), names(item.get("switches"), expand)
        links = _link(top | item, "uplink"), _link(top | item, "host_link")
        switches.append(Switch(name(item["name"]), line(node), hosts, children, *links))
    return build_tree(switches)


def _link(values: Mapping[str, yaml.Node], key: str) -> tuple[float | None, float | None]:
    speed, latency = values.get(key), values.get(f"{key}_latency")
    return (
        None if speed is None else scalar(speed, parse_rate),
        None if latency is None else scalar(latency, parse_duration),
    )
