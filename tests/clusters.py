"""Small clusters, topology files and nccl-tests logs, for the tests of planning."""

import csv
import json
from pathlib import Path

import pytest

from onemesh.cli.main import main
from onemesh.collectives.schedules.group import locate
from onemesh.topology.model import Host, Node, Topology

PUBLIC = Path(__file__).resolve().parents[2] / "shared" / "data"
needs_public_files = pytest.mark.skipif(
    not PUBLIC.is_dir(), reason="the public files in ../shared are absent"
)

SLURM_CONF = """\
# Two racks, whose hosts alternate by name
SwitchName=left Nodes=n[1,3]
SwitchName=right Nodes=n[2,4] LinkSpeed=900
SwitchName=spine Switches=left,right
"""

SLURM_YAML = """\
- topology: spare
  flat: true
- topology: fabric
  cluster_default: true
  tree:
    switches:
      - switch: spine
        children: left,right
      - switch: left
        nodes: n[1,3]
      - switch: right
        nodes: n[2,4]
"""

OWN_FORMAT = """\
onemesh_topology: 1
host_link: 10Gbit
switches:
  - {name: spine, switches: [left, right]}
  - {name: left, hosts: "n[1,3]", uplink: 400Mbit, uplink_latency: 5us}
  - {name: right, hosts: [n2, n4], uplink: 400Mbit}
"""

NCCL_XML = """\
<system version="1">
  <cpu numaid="0" affinity="0000000f">
    <pci busid="0000:10:00.0" class="0x060400">
      <pci busid="0000:12:00.0" class="0x030200">
        <gpu dev="0"><nvlink target="0000:82:00.0" count="4" tclass="0x030200"/></gpu>
      </pci>
      <pci busid="0000:13:00.0" class="0x020700"><nic><net name="ib0" speed="200000"/></nic></pci>
    </pci>
  </cpu>
  <cpu numaid="1" affinity="000000f0">
    <pci busid="0000:82:00.0" class="0x030200">
      <gpu dev="1"><nvlink target="0000:12:00.0" count="4" tclass="0x030200"/></gpu>
    </pci>
    <pci busid="0000:83:00.0" class="0x020700">
      <nic><net name="ib1" speed="100000"/><net name="ib2" speed="100000"/></nic>
    </pci>
  </cpu>
</system>
"""

NVIDIA_SMI = """\
\t\x1b[4mGPU0\tGPU1\tNIC0\tNIC1\tCPU Affinity\tNUMA Affinity\tGPU NUMA ID\x1b[0m
GPU0\t X \tNV4\tSYS\tPIX\t0-3\t0\t\tN/A
GPU1\tNV4\t X \tPXB\tSYS\t4-7\t1\t\tN/A
NIC0\tSYS\tPXB\t X \tSYS
NIC1\tPIX\tSYS\tSYS\t X

NIC Legend:

  NIC0: mlx5_0
  NIC1: mlx5_1
"""

ROCM_SMI = """\
==== ROCm System Management Interface ====
==== Link Type between two GPUs ====
       GPU0  GPU1  GPU2
GPU0   0     XGMI  PCIE
GPU1   XGMI  0     PCIE
GPU2   PCIE  PCIE  0
==== Numa Nodes ====
GPU[0] : (Topology) Numa Node: 0
GPU[1] : (Topology) Numa Node: 0
GPU[2] : (Topology) Numa Node: 1
==== End of ROCm SMI Log ====
"""


def write(folder, text, name="file"):
    (folder / name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return str(folder / name)


def table(path):
    if not PUBLIC.is_dir():
        return []
    return list(csv.DictReader((PUBLIC / path).read_text().splitlines(), delimiter="\t"))


def json_of(capsys, *words):
    capsys.readouterr()
    assert main([*map(str, words), "--json"]) == 0
    return json.loads(capsys.readouterr().out)


def refusal(capsys, *words):
    """The one line with which a command ends."""
    capsys.readouterr()
    try:
        status = main(list(map(str, words)))
    except SystemExit as exit:
        status = exit.code
    (line,) = capsys.readouterr().err.splitlines()
    assert status == 2
    return line


def flat(ranks):
    return locate([f"n{rank}" for rank in range(ranks)])


def racked(ranks, per_host=2, racks=3, uplink=None):
    """Hosts are dealt to the racks in turn, so name order is the worst order."""
    names = [f"n{rank // per_host}" for rank in range(ranks)]
    hosts = {name: Host(f"r{int(name[1:]) % racks}") for name in names}
    switches = {"top": Node()} | {f"r{rack}": Node("top", uplink) for rack in range(racks)}
    return locate(names, Topology(hosts, switches))


def uneven(ranks):
    """Hosts of 1 to 4 ranks in no order, at unequal depths, under two roots and under none."""
    parents = ["deep", "top", "rack", None, "deep", "apart", "rack", "rack", "mid", "deep", "other", "apart"]
    names = [f"n{host}" for host in range(40) for _ in range(1 + host * 3 % 4)][:ranks]
    hosts = {name: Host(parents[int(name[1:]) % len(parents)]) for name in names}
    above = {"top": None, "mid": "top", "deep": "mid", "other": "mid", "rack": "top", "apart": None}
    return locate(names[::2] + names[1::2], Topology(hosts, {name: Node(up) for name, up in above.items()}))


def nccl_log(nodes, gpus, microseconds, program="all_reduce_perf"):
    """An all-reduce's log, with a row for each size in `microseconds`."""
    ranks = nodes * gpus
    lines = [f"# Collective test starting: {program}"] * bool(program) + ["# Using devices"]
    lines += [f"#  Rank {r} Group 0 Pid 7 on n{r // gpus} device {r % gpus} [0x01] GPU" for r in range(ranks)]
    lines.append("#  size  count  type  redop  root  time  algbw  busbw #wrong  time  algbw  busbw #wrong")
    for size, time in microseconds.items():
        algbw = size / time / 1e3
        timing = f"{time:.2f} {algbw:.2f} {algbw * 2 * (ranks - 1) / ranks:.2f} 0"
        lines.append(f"  {size} {size // 4} float sum -1 {timing} {timing}")
    return "\n".join(lines) + "\n"
