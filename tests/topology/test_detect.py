from types import SimpleNamespace

import pynvml
import pytest

from onemesh.topology.detect import detect_machine, detect_topology
from onemesh.topology.machine import Device, Machine


def put(folder, **files):
    folder.mkdir(parents=True, exist_ok=True)
    for name, text in files.items():
        (folder / name).write_text(f"{text}\n")
    return folder


def link(path, target):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.symlink_to(target)


@pytest.fixture
def sysfs(tmp_path, monkeypatch):
    """Two sockets, each with a PCIe switch that holds a GPU and a NIC. The second NIC has two ports."""

    def absent():
        raise pynvml.NVMLError(pynvml.NVML_ERROR_LIBRARY_NOT_FOUND)

    monkeypatch.setattr(pynvml, "nvmlInit", absent)
    for numa in (0, 1):
        put(tmp_path / f"devices/system/node/node{numa}")
        switch = tmp_path / f"devices/pci0000:{numa}0/0000:{numa}0:01.0/0000:{numa}1:00.0"
        near = {"numa_node": numa, "local_cpulist": f"{4 * numa}-{4 * numa + 3}"}
        gpu = put(
            switch / f"0000:{numa}2:00.0/0000:{numa}3:00.0", vendor="0x1002", **near, **{"class": "0x120000"}
        )
        link(tmp_path / "bus/pci/devices" / gpu.name, gpu)
        for port in range(numa + 1):
            function = put(switch / f"0000:{numa}2:01.0/0000:{numa}4:00.{port}", **near)
            link(tmp_path / f"class/infiniband/ib{numa}{port}/device", function)
            put(tmp_path / f"class/infiniband/ib{numa}{port}/ports/1", rate="100 Gb/sec (4X EDR)")
            link(tmp_path / f"class/net/eth{numa}{port}/device", function)
        node = put(
            tmp_path / f"class/kfd/kfd/topology/nodes/{numa}",
            properties=f"location_id {0x300 + 0x1000 * numa}",
        )
        put(node / "io_links/0", properties=f"type 11\nnode_from {numa}\nnode_to {1 - numa}")
    put(tmp_path / "class/net/lo")
    put(tmp_path / "bus/pci/devices/0000:02:00.0", vendor="0x1a03", **{"class": "0x030000"})
    return tmp_path


def test_sysfs_gives_gpus_cards_and_xgmi(sysfs):
    machine = detect_machine(sysfs)
    assert [(gpu.name, gpu.numa, gpu.cpus[0]) for gpu in machine.gpus] == [
        ("0000:03:00.0", 0, 0),
        ("0000:13:00.0", 1, 4),
    ]
    assert [(nic.name, nic.bandwidth) for nic in machine.nics] == [("ib00", 12.5e9), ("ib10", 25e9)]
    assert [machine.nic_path(1, nic) for nic in (0, 1)] == ["SYS", "PIX"]
    assert machine.links == {(0, 1): 1} and machine.numa_nodes == (0, 1)


def test_nvml_names_the_usable_gpus_and_their_switch_links(sysfs, monkeypatch):
    def state(handle, link):
        if link >= 12:
            raise pynvml.NVMLError(pynvml.NVML_ERROR_INVALID_ARGUMENT)
        return link != 3

    answers = {
        "Init": lambda: None,
        "Shutdown": lambda: None,
        "DeviceGetCount": lambda: 1,
        "DeviceGetHandleByIndex": lambda index: index,
        "DeviceGetPciInfo": lambda handle: SimpleNamespace(domain=0, bus=0x13, device=0),
        "DeviceGetNvLinkState": state,
        "DeviceGetNvLinkRemoteDeviceType": lambda handle, link: pynvml.NVML_NVLINK_DEVICE_TYPE_SWITCH,
    }
    for name, answer in answers.items():
        monkeypatch.setattr(pynvml, f"nvml{name}", answer)
    machine = detect_machine(sysfs)
    assert [gpu.numa for gpu in machine.gpus] == [1] and machine.switch_links == {0: 11}


def test_the_environment_names_this_host_and_its_rack(monkeypatch):
    monkeypatch.setenv("ONEMESH_HOST", "n7")
    monkeypatch.setenv("RACK_ID", "r2")
    assert detect_topology().path("n7") == ("r2",)


def test_gpus_with_equal_choices_spread_over_the_nics():
    machine = Machine((Device("gpu"),) * 4, (Device("a"), Device("b")))
    assert [machine.nearest_nic(gpu).name for gpu in range(4)] == ["a", "a", "b", "b"]


def test_gpus_are_ordered_along_their_links():
    machine = Machine((Device("gpu"),) * 4, links={(0, 2): 1, (1, 2): 1, (1, 3): 1, (0, 3): 1})
    assert machine.gpu_order() == [0, 2, 1, 3]


def test_slurm_names_the_node_and_every_switch_above_it(monkeypatch):
    for name in ("RACK_ID", "ONEMESH_HOST"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("SLURMD_NODENAME", "n7")
    monkeypatch.setenv("SLURM_TOPOLOGY_ADDR", "core.s[1-2].leaf3.n7")
    monkeypatch.setenv("SLURM_TOPOLOGY_ADDR_PATTERN", "switch.switch.switch.node")
    assert detect_topology().path("n7") == ("core", "s[1-2]", "leaf3")
