"""The solver, with no worker."""

import numpy as np
import pytest
import torch

from onemesh import DeviceMesh, Replicate, Shard
from onemesh.collectives.cost.axes import axis_prices
from onemesh.layout.layout import Layout
from onemesh.sharding.calls import Call, Operand
from onemesh.sharding.factors import Factors, solve
from onemesh.sharding.op_table import aten, describe
from onemesh.topology.model import Topology, with_racks

HOSTS = [f"node{host}" for host in range(4) for _ in range(2)]
TOPOLOGY = with_racks(Topology(), {host: f"rack{int(host[-1]) // 2}" for host in HOSTS})


def test_a_byte_costs_more_between_racks_than_between_hosts_and_least_within_one():
    racks, hosts, within = axis_prices((2, 2, 2), HOSTS, TOPOLOGY)
    assert racks > hosts > within == 1


@pytest.mark.parametrize("slow", [0, 1])
def test_the_solver_moves_more_within_a_host_to_move_less_between_hosts(slow):
    mesh, fast = DeviceMesh("cpu", np.arange(4).reshape(2, 2)), 1 - slow

    def operand(index, shape, placements):
        layout = Layout.of(mesh, shape, [placements.get(axis, Replicate()) for axis in range(2)])
        return Operand(index, layout, (shape[1], 1), torch.float32)

    # Both split the rows: the small one between hosts, and the large one within them.
    small, large = operand(0, (8, 1), {slow: Shard(0)}), operand(1, (8, 4), {fast: Shard(0)})

    def rows_of_result(prices):
        call = Call(describe(aten.mul.Tensor), (small, large), {}, [small, large], [], mesh, prices)
        return solve(call, Factors({small: "ij", large: "ij"}, ["ij"])).outputs[0].splits[0]

    hosts = np.array([["a", "a"], ["b", "b"]]).swapaxes(0, slow).ravel().tolist()
    by_bytes, by_cost = rows_of_result(()), rows_of_result(axis_prices((2, 2), hosts, Topology()))
    assert all(
        by_bytes.span(mesh, r)
        and set(range(*by_bytes.span(mesh, r)[0])) <= set(range(*large.layout.box(r)[0][0]))
        for r in range(4)
    )
    assert all(
        set(range(*by_cost.span(mesh, r)[0])) <= set(range(*small.layout.box(r)[0][0])) for r in range(4)
    )
