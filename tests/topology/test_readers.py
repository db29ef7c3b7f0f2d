import contextlib
import itertools
import random
import re

import pytest

from onemesh.errors import InputError
from onemesh.topology.model import Node
from onemesh.topology.ordering import order_hosts
from onemesh.topology.readers import read_topology
from onemesh.topology.readers.hostlist import Expander, compress
from tests import clusters
from tests.clusters import NCCL_XML, NVIDIA_SMI, OWN_FORMAT, PUBLIC, ROCM_SMI, SLURM_CONF, SLURM_YAML, write

OURS = {
    "conf": SLURM_CONF,
    "slurm.yaml": SLURM_YAML,
    "own.yaml": OWN_FORMAT,
    "xml": NCCL_XML,
    "nvidia": NVIDIA_SMI,
    "rocm": ROCM_SMI,
    "hosts": "n1 slots=2\nn2 slots=4\n",
}
THEIRS = [path for path in sorted(PUBLIC.glob("topology/*/*")) if path.suffix != ".tsv"]


def recased(change):
    return lambda text: re.sub(r"\x1b\[\d*m|(.)", lambda m: change(m[0]) if m[1] else m[0], text)


RESAVED = {
    "crlf": lambda text: text.replace("\n", "\r\n"),
    "bom": lambda text: "\ufeff" + text,
    "utf-16": lambda text: text.encode("utf-16"),
    "no tabs": lambda text: text.expandtabs(),
    "wide": lambda text: re.sub(r"(?<=[^\s-]) ", "   ", text),
    "indented": lambda text: "\n" + re.sub(r"(?m)^(?!---)", "  ", text),
    "trailing": lambda text: text.replace("\n", " \t\n\n"),
    "upper": recased(str.upper),
    "lower": recased(str.lower),
    "bash": lambda text: f"(base) ada@login1:~/work$ cat file\n{text}\nada@login1:~/work$ ",
    "root": lambda text: f"[root@n1 ~]# nvidia-smi topo -m\n{text}",
    "bare root": lambda text: f"n9# cat file\n{text}",
    "dollar": lambda text: f"$ rocm-smi --showtopo\n{text}",
    "powershell": lambda text: f"PS C:\\Users\\Ada L> nvidia-smi topo -m\n{text}",
    "fenced": lambda text: f"```text\n{text}\n```\n",
}


@pytest.fixture
def read(tmp_path):
    return lambda *texts: read_topology([write(tmp_path, text, f"file{i}") for i, text in enumerate(texts)])


@pytest.mark.parametrize("text", [SLURM_CONF, SLURM_YAML, OWN_FORMAT])
def test_three_formats_give_one_tree(read, text):
    topology = read(text)
    assert order_hosts(topology.hosts, topology) == ["n1", "n3", "n2", "n4"]
    assert topology.path("n4") == ("spine", "right")


def test_our_format_gives_speeds(read):
    topology = read(OWN_FORMAT)
    assert topology.switches["left"] == Node("spine", 50e6, pytest.approx(5e-6))
    assert topology.hosts["n2"].bandwidth == 1.25e9


def test_slurm_trees_may_be_irregular(read):
    topology = read(
        "SwitchName=a Nodes=n[1-2],\\\nn3\nSwitchName=b Nodes=n[3-4]\nSwitchName=up Switches=a\n"
        "SwitchName=up2 Switches=a\nBlockName=c Nodes=m[08-10]\nBlockSizes=3\n"
    )
    assert [topology.path(host) for host in ("n3", "n4", "m09")] == [("up", "a"), ("b",), ("c",)]


@pytest.mark.parametrize(
    ("text", "slots"),
    [
        ("a slots=2 max_slots=8\nb\n", {"a": 2, "b": 1}),
        ("a:4\nb:1\n", {"a": 4, "b": 1}),
        ("a\na\nb\na\n", {"a": 3, "b": 1}),
        ("a\nb\n", {"a": None, "b": None}),
        ("a 2 all.q@a UNDEFINED\n", {"a": 2}),
        ("a# the first\nb\nada@c slots=2 # the last\n", {"a": 1, "b": 1, "c": 2}),
    ],
)
def test_host_files(read, text, slots):
    assert {name: host.slots for name, host in read(text).hosts.items()} == slots


def test_xml_counts_cards_rather_than_ports(read):
    machine = read(NCCL_XML).machine
    assert [(gpu.numa, gpu.cpus) for gpu in machine.gpus] == [(0, (0, 1, 2, 3)), (1, (4, 5, 6, 7))]
    assert [nic.bandwidth for nic in machine.nics] == [25e9, 25e9]
    assert [machine.nearest_nic(gpu).name for gpu in (0, 1)] == ["ib0", "ib1,ib2"]
    assert machine.links == {(0, 1): 4}


def test_nvidia_smi_gives_links_and_nearest_nics(read):
    machine = read(NVIDIA_SMI).machine
    assert machine.links == {(0, 1): 4} and machine.numa_nodes == (0, 1)
    assert [machine.nearest_nic(gpu).name for gpu in (0, 1)] == ["mlx5_1", "mlx5_0"]


def test_nv12_to_every_peer_is_one_total_through_a_switch(read):
    rows = [f"GPU{i} " + " ".join("X" if i == j else "NV12" for j in range(3)) for i in range(3)]
    machine = read("\n".join(["GPU0 GPU1 GPU2", *rows])).machine
    assert (machine.links, machine.switch_links) == ({}, {0: 12, 1: 12, 2: 12})


def test_rocm_smi_gives_islands(read):
    assert read(ROCM_SMI).machine.islands() == [[0, 1], [2]]


def test_a_host_file_picks_its_hosts_from_the_cluster(read):
    topology = read("N4.example.org:2\nn1:2\nn3:2\nlogin:1\n", SLURM_CONF, NCCL_XML)
    assert order_hosts(topology.hosts, topology) == ["n1", "n3", "N4.example.org", "login"]
    assert topology.path("n4") == ("spine", "right") and len(topology.machine_of("n1").gpus) == 2


def test_hosts_that_differ_have_no_one_count(read):
    machine = read(NCCL_XML, ROCM_SMI, NVIDIA_SMI).machine
    assert (machine.gpus, len(machine.nics), machine.differing) == (None, 2, ("GPUs",))


def test_files_that_contradict_each_other_are_refused(read):
    with pytest.raises(InputError, match="file1: 'n1' is under 'right', but under 'left'"):
        read(SLURM_CONF, "SwitchName=right Nodes=n1")


def facts(read, text):
    try:
        topology = read(text)
    except InputError as error:
        return re.sub(r"line \d+", "", str(error)).lower()
    return repr((topology.hosts, topology.switches, topology.machine)).lower()


@pytest.mark.parametrize("source", [*OURS, *THEIRS], ids=lambda source: getattr(source, "name", source))
def test_a_file_reads_the_same_however_it_was_saved(read, source):
    text = OURS[source] if source in OURS else source.read_text()
    expected = facts(read, text)
    assert [name for name, resave in RESAVED.items() if facts(read, resave(text)) != expected] == []


ENTITIES = '<!DOCTYPE s [<!ENTITY a "aaaa"><!ENTITY b "&a;&a;">]><system>&b;</system>'


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("SwitchName=a Switches=b\nSwitchName=b Switches=a", r"line \d: the switches form a cycle"),
        ("SwitchName=a Nodes=n[1-999999999]", "line 1: .* past the limit of 200,000 names"),
        ("n[1-999]x[1-999]y[1-999]", "past the limit"),
        ("SwitchName=a Nodes=n[1-", "line 1: .*cut off"),
        ("SwitchName=a Nodes=n[4-1]", "rising range"),
        ("SwitchName=a Switches=b", "'b', which is not defined"),
        ("SwitchName=a Nodes=x\nSwitchName=a Nodes=y", "line 2: 'a' is already defined on line 1"),
        (
            "".join(f"SwitchName=s{i} Switches=s{i + 1}\n" for i in range(3000)) + "SwitchName=s3000 Nodes=n",
            "16 levels",
        ),
        (ENTITIES, "entities are not allowed"),
        (NCCL_XML[:400], "line 10: bad XML.*cut off"),
        ('<graphs version="1"/>', "an NCCL graph file"),
        ("<system/>", "describes no host"),
        ("<system><cpu>" + "<pci>" * 5000 + "</pci>" * 5000 + "</cpu></system>", "nested past the limit"),
        (NVIDIA_SMI[: NVIDIA_SMI.index("NIC1\tPIX")], "the row of NIC1 is missing"),
        (ROCM_SMI[: ROCM_SMI.index("GPU[2]")], "cut off"),
        (OWN_FORMAT.replace(": 1\n", ": 2\n"), "line 1: version 2 is not 1"),
        (OWN_FORMAT.replace("10Gbit", "10G"), "line 2: '10G' is not a link speed"),
        (OWN_FORMAT.replace("uplink:", "uplnk:"), "line 5: 'uplnk' is not a key"),
        ("- topology: " + "[" * 20, "nested past the limit"),
        ("n1 slots=many", "'many' is not a number of slots"),
        ("Dear reader, hello", "line 1: .* is not the start of a topology"),
        (b"\x7fELF\0\0", "not a text file"),
        ("# nothing\n", "empty"),
    ],
    ids=lambda value: repr(value)[:30],
)
def test_a_bad_file_gets_one_line_with_its_name_and_the_cause(read, text, message):
    with pytest.raises(InputError, match=f"file0: .*{message}") as caught:
        read(text)
    assert "\n" not in str(caught.value) and len(str(caught.value)) < 400


@pytest.mark.parametrize("name", OURS)
def test_damage_raises_nothing_but_input_errors(read, name):
    text, chance, refused = OURS[name], random.Random(0), 0
    for cut in range(0, len(text), 5):
        for damaged in (text[:cut], text[:cut] + chance.choice('\n[],:=<"-9 ²') + text[cut + 2 :]):
            refused += 1
            with contextlib.suppress(InputError):
                read(damaged)
                refused -= 1
    assert refused > 0


def test_host_lists_keep_leading_zeros():
    assert Expander()("n[08-10,7],r[1-2]g[1-2]") == [
        "n08",
        "n09",
        "n10",
        "n7",
        "r1g1",
        "r1g2",
        "r2g1",
        "r2g2",
    ]


def test_a_compressed_list_expands_to_the_same_names():
    names = ["n", "n8", "n9", "n10", "n09", "n010", "a1-9", "a1-10"]
    for three in map(list, itertools.product(names, repeat=3)):
        assert Expander()(compress(three)) == three


def public(folder):
    rows = clusters.table(f"topology/{folder}/EXPECTED.tsv")
    return [pytest.param(PUBLIC / "topology" / folder / row["file"], row, id=row["file"]) for row in rows]


def pairs(machine):
    return ",".join(f"{i}-{j}x{count}" for (i, j), count in sorted(machine.links.items())) or "-"


@clusters.needs_public_files
class TestPublicFiles:
    @pytest.mark.parametrize(("path", "row"), public("slurm"))
    def test_slurm(self, path, row):
        if row["roots"] == "0":
            with pytest.raises(InputError, match="cycle"):
                read_topology(path)
            return
        topology = read_topology(path)
        if row["topology"] in ("-", "topo-switch"):
            names = list(topology.hosts)
            assert (len(names), names[0], names[-1]) == (
                int(row["nodes"]),
                row["first_node"],
                row["last_node"],
            )
            assert len(topology.switches) == int(row["switches_or_groups"])
            assert len({host.parent for host in topology.hosts.values()}) == int(row["groups_with_nodes"])

    @pytest.mark.parametrize(("path", "row"), public("nccl-xml"))
    def test_xml(self, path, row):
        if row["root"] != "system":
            with pytest.raises(InputError, match="graph file"):
                read_topology(path)
            return
        machine = read_topology(path).machine
        found = machine.gpus or (), machine.nics or (), machine.numa_nodes, machine.switch_links
        keys = "gpus", "nic_devices", "numa_nodes", "gpus_on_nvswitch"
        assert [len(things) for things in found] == [int(row[key]) for key in keys]
        assert pairs(machine) == row["pairs_by_dev"]
        assert row["fast_islands"] in ("-", str(len(machine.islands())))

    @pytest.mark.parametrize(("path", "row"), public("nvidia-smi") + public("rocm-smi"))
    def test_smi(self, path, row):
        machine = read_topology(path).machine
        assert (
            ",".join("N/A" if gpu.numa is None else str(gpu.numa) for gpu in machine.gpus)
            == row["numa_of_gpu"]
        )
        if "xgmi_pairs" in row:
            assert len(machine.links) == int(row["xgmi_pairs"])
        else:
            assert (len(machine.nics), len(machine.islands())) == (int(row["nics"]), int(row["fast_islands"]))
            assert ("all" if machine.switch_links else pairs(machine)) == row["pairs"]

    @pytest.mark.parametrize(("path", "row"), public("hostfile"))
    def test_host_files(self, path, row):
        hosts = read_topology(path).hosts
        assert (len(hosts), min(hosts), max(hosts)) == (int(row["hosts"]), row["first"], row["last"])
        assert sum(host.slots for host in hosts.values()) >= int(row["stated_slots"])


@pytest.mark.parametrize(
    "text", ["gpu0 slots=8\ngpu1 slots=8", "gpu0\ngpu1", "gpu0:4\ngpu1:4", "gpu0 8\ngpu1 8"]
)
def test_a_host_may_be_called_gpu0(tmp_path, text):
    (tmp_path / "hosts").write_text(text)
    assert list(read_topology(tmp_path / "hosts").hosts) == ["gpu0", "gpu1"]


@pytest.mark.parametrize("nothing", ["", "Nodes=", "Nodes=(null)"])
def test_a_leaf_switch_may_have_no_nodes(tmp_path, nothing):
    lines = ["SwitchName=top Switches=s[1-2]", "SwitchName=s1 Nodes=n1", f"SwitchName=s2 {nothing}"]
    (tmp_path / "topology.conf").write_text("\n".join(lines))
    assert read_topology(tmp_path / "topology.conf").path("n1") == ("top", "s1")
