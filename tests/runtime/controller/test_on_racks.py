"""Whole jobs on emulated hosts, with real TCP between them."""

import json
import os
import secrets
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from tests import racks
from tests.processes import PATIENCE, ROOT, WORKER, eventually

pytestmark = [pytest.mark.timeout(900)]
OUTPUT = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
TOKEN = {"ONEMESH_TOKEN": "a token that only this test knows"}


@pytest.fixture(autouse=True)
def _needs_namespaces():
    if reason := racks.unavailable():
        pytest.skip(reason)


@pytest.fixture
def cluster():
    with racks.Racks(2, 2) as cluster:
        yield cluster


def succeeds(process):
    output = process.communicate()[0]
    assert process.returncode == 0, output
    return output


def run_module(*arguments):
    return succeeds(subprocess.Popen([sys.executable, "-m", *arguments], cwd=ROOT, **OUTPUT))


def run_job(cluster, folder, variables, **arguments):
    succeeds(cluster.popen("node4", ["mount", "-t", "tmpfs", "none", folder], **OUTPUT))
    command = [
        sys.executable,
        "-m",
        "tests.runtime.controller.job",
        json.dumps({**arguments, "join_timeout": PATIENCE}),
        folder,
    ]
    succeeds(cluster.popen("node1", command, variables, cwd=ROOT, **OUTPUT))


def test_workers_that_join_give_the_one_host_results(cluster, tmp_path):
    # The controller's neighbour comes through loopback, and the racks are known only to the workers.
    workers = [
        cluster.popen(
            host,
            [*WORKER, f"{'localhost' if host == 'node1' else 'node1'}:29600", "--wait", PATIENCE],
            {**TOKEN, "RACK_ID": rack},
            **OUTPUT,
        )
        for rack, hosts in cluster.racks.items()
        for host in hosts
    ]
    run_job(cluster, tmp_path, TOKEN, listen="0.0.0.0:29600", num_workers=4)
    assert [succeeds(worker) for worker in workers] == [""] * 4
    assert eventually(lambda: not cluster.processes())


@pytest.mark.sweep
def test_workers_that_ray_places_give_the_one_host_results(cluster, tmp_path):
    head = f"{cluster.address('node1')}:6379"
    variables = {"RAY_TMPDIR": cluster.directory, "RAY_USAGE_STATS_ENABLED": 0}
    variables |= {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32)}

    variables |= {"RAY_enable_worker_prestart": 0}
    for host in cluster.hosts:  # In turn, because they name their sockets in one folder.
        command = [
            Path(sys.executable).with_name("ray"),
            "start",
            f"--node-ip-address={cluster.address(host)}",
        ]
        command += ["--num-cpus=1", "--num-gpus=0", "--object-store-memory=80000000", "--disable-usage-stats"]
        command += ["--head", "--include-dashboard=false"] if host == "node1" else [f"--address={head}"]
        with open(cluster.directory / "ray.log", "w") as log:  # Ray's daemons would hold a pipe open.
            # On a busy machine a node misses Ray's own deadline for starting, so it has three tries.
            tries = (cluster.popen(host, command, variables, stdout=log, stderr=log) for _ in range(3))
            assert any(node.wait() == 0 for node in tries), Path(log.name).read_text()
    run_job(cluster, tmp_path, variables, ray=head, topology=str(cluster.topology))
    assert not [pid for pid in cluster.processes() if WORKER[1:] == psutil.Process(pid).cmdline()[1:4]]


@pytest.mark.sweep
def test_slabs_and_blocks_send_30_percent_fewer_bytes_between_racks_than_in_name_order():
    slabs, blocks = map(json.loads, run_module("tests.runtime.controller.halo_bytes").splitlines())
    assert (slabs["mesh"], blocks["mesh"]) == ([4], [2, 4])
    for counts in (slabs, blocks):
        assert 0 < counts["ours"] <= 0.7 * counts["names"]


@pytest.mark.sweep
def test_one_seeded_fault_of_each_kind():
    assert run_module("tests.faults", "0", "1", "2", "3", "4", "--jobs=3").endswith("\n5 ok\n")


def test_a_few_runs_under_recovery_end_as_unbroken_ones():
    """A whole emulated host; a stencil on fewer workers; and replacements under `dp` and `tp`."""
    assert int(run_module("tests.kills", "3", "17", "6").rpartition("faults: ")[2].partition(",")[0]) > 0


@pytest.mark.sweep
def test_seeded_faults_of_relays():
    assert run_module("tests.faults", "100", "101", "102", "103").endswith("\n4 ok\n")


def test_the_example_resumes_on_fewer_workers_and_they_end_with_a_killed_controller(cluster, tmp_path):
    workers = [
        cluster.popen(host, [*WORKER, "spine:29600", "--wait", PATIENCE], TOKEN, **OUTPUT)
        for host in cluster.hosts[:2]
    ]
    options = [
        "--listen=spine:29600",
        "--workers=2",
        "--steps=1000000",
        "--every=5",
        f"--checkpoint={tmp_path}",
    ]
    example = cluster.popen(
        racks.SPINE, [sys.executable, "-u", ROOT / "examples/resume.py", *options], TOKEN, **OUTPUT
    )

    def read_until(start):
        lines = []
        while not lines or not lines[-1].startswith(start):
            lines.append(example.stdout.readline())
            assert lines[-1], "".join(lines)
        return lines

    read_until("step 10:")
    os.kill(workers[0].pid, signal.SIGKILL)
    lost = read_until(str(ROOT))[-1]
    assert "on node1) is lost" in lost and "goes on from the snapshot" in lost and "mesh (dp=1)" in lost
    read_until("step")
    example.kill()
    assert "the controller at spine:29600 has gone" in workers[1].communicate(timeout=PATIENCE)[0]
    assert workers[1].returncode == 1
    assert eventually(lambda: not cluster.processes())
