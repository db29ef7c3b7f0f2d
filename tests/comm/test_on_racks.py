"""The backend on emulated hosts, over real TCP."""

import subprocess
import sys

import pytest

from tests import racks

PROGRAM = """
import sys, torch, torch.distributed as dist
dist.init_process_group("onemesh")
x = torch.arange(1 << 20) % 1000 * (dist.get_rank() + 1.0)
dist.all_reduce(x)
dist.barrier()
print(torch.equal(x, torch.arange(1 << 20) % 1000 * 10.0), flush=True)
sys.stdin.readline()
try:
    dist.all_reduce(x)
except RuntimeError as error:
    print(error)
"""


def test_a_sum_crosses_each_uplink_once_and_a_killed_rank_is_named():
    if reason := racks.unavailable():
        pytest.skip(reason)
    with racks.Racks(2, 2) as cluster:
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        ranks = cluster.launch(
            [sys.executable, "-c", PROGRAM], {"ONEMESH_TOPOLOGY": cluster.topology}, **pipes
        )
        assert [rank.stdout.readline() for rank in ranks] == ["True\n"] * 4
        # Half of the 4 MiB leaves a rack to be summed, and the other half as sums. A ring would send 6 MiB.
        for counts in cluster.uplink_bytes().values():
            assert counts == pytest.approx((4 << 20, 4 << 20), rel=0.15)

        ranks.pop(2).kill()
        for rank in ranks:
            rank.stdin.close()
        for rank in ranks:
            assert "lost rank 2" in rank.stdout.read()
            assert rank.wait() == 0
        assert not cluster.processes()


def test_a_cut_link_drops_packets_until_it_is_mended():
    if reason := racks.unavailable():
        pytest.skip(reason)
    # Nothing listens, so a host that is reached refuses.
    knock = "import socket; s = socket.socket(); s.settimeout({}); s.connect(('node2', 9))"
    with racks.Racks(2, 1) as cluster:

        def answer(seconds):
            command = [sys.executable, "-c", knock.format(seconds)]
            return cluster.popen("node1", command, stderr=subprocess.PIPE, text=True).communicate()[1]

        cluster.cut("rack2")
        assert "timed out" in answer(0.3)
        cluster.mend("rack2")
        assert "refused" in answer(30)
