"""Slurm's topology.yaml. Of several topologies the cluster's default is read, or else the first."""

import re

from onemesh.errors import InputError
from onemesh.topology.model import Topology
from onemesh.topology.readers.hostlist import Expander
from onemesh.topology.readers.switches import Switch, build_tree
from onemesh.topology.readers.yaml_tree import line, mapping, name, names, parse, scalar, sequence

SIGNATURE = re.compile(r"""(?i)^[-\[{ \t"']{0,200}topology["']?\s*:(\s|")""", re.MULTILINE)

_KINDS = {"tree": ("switches", "switch"), "block": ("blocks", "block")}


def read(lines: list[str]) -> Topology:
    nodes = sequence(parse(lines))
    entries = [mapping(node, ["topology"], None) for node in nodes]
    for node, entry in zip(nodes, entries):
        if not entry.keys() - {"topology", "cluster_default"}:
            raise InputError(
                f"line {line(node)}: the topology is not a tree, block or flat: is the file cut off?"
            )
    defaults = [
        entry
        for entry in entries
        if "cluster_default" in entry and scalar(entry["cluster_default"], str.lower) in ("true", "yes")
    ]
    entry = (defaults or entries)[0]
    for kind, (plural, singular) in _KINDS.items():
        if kind in entry:
            expand = Expander()
            switches = []
            for node in sequence(mapping(entry[kind], [plural], None)[plural]):
                item = mapping(node, [singular], ["nodes", "children"])
                hosts, children = names(item.get("nodes"), expand), names(item.get("children"), expand)
                if hosts or kind == "tree":  # Slurm allows an empty block
                    switches.append(Switch(name(item[singular]), line(node), hosts, children))
            return build_tree(switches)
    if "flat" not in entry:
        raise InputError(f"line {line(entry['topology'])}: only tree, block and flat topologies can be read")
    return Topology()
