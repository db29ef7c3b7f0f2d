from dataclasses import replace

import numpy as np
import pytest

from onemesh.collectives.calibration.sample import Sample
from onemesh.collectives.choice import Pricer, choose
from onemesh.collectives.cost.model import bus_factor
from onemesh.collectives.cost.network import Costs
from onemesh.collectives.cost.simulator import simulate
from onemesh.collectives.cost.traffic import uplink_bytes
from onemesh.collectives.fitting import fit_costs
from onemesh.collectives.schedules.algorithms import ALGORITHMS, COLLECTIVES
from onemesh.errors import InputError
from tests.clusters import flat, racked, uneven

L, B = 20e-6, 1e9
IDEAL = Costs(call=0, network_latency=L, message=0, host_bandwidth=B, reduce_bandwidth=np.inf, collision=0)


@pytest.mark.parametrize("ranks", [2, 5, 16])
def test_a_ring_costs_what_the_textbook_says(ranks):
    group, size = flat(ranks), 80 << 14
    quote = Pricer("all_reduce", group, IDEAL).quote("ring", size)
    expected = 2 * (ranks - 1) * L + 2 * (ranks - 1) / ranks * size / B
    assert quote.seconds == pytest.approx(expected, rel=1e-4)
    assert simulate(quote.schedule, group, size, IDEAL).seconds == pytest.approx(expected, rel=1e-4)


def test_a_doubled_and_pipelined_tree_nears_its_limit():
    pricer, size = Pricer("all_reduce", flat(64), IDEAL), 1 << 30
    quote = pricer.quote("tree", size)
    assert quote.schedule.channels == 2 and quote.schedule.segments > 8
    assert 1 < quote.seconds / (2 * size / B + 2 * L * 6) < 1.2


@pytest.mark.parametrize("hosts", [64, 1024])
def test_trees_win_for_small_messages_at_scale_and_rings_for_large(hosts):
    names = [f"n{host}" for host in range(hosts)]
    assert [choose("all_reduce", names, size).algorithm for size in (8, 1 << 32)] == ["tree", "ring"]


def test_behind_slow_uplinks_the_choice_sends_the_least_that_is_possible():
    group, size = racked(4, per_host=1, racks=2, uplink=50e6), 16 << 20
    best = next(iter(Pricer("all_reduce", group).quotes(size).values()))
    assert uplink_bytes(best.traffic, group, size) == {"r0": (size, size), "r1": (size, size)}
    assert best.seconds == pytest.approx(size / 50e6, rel=0.15)


@pytest.mark.parametrize("cluster", [racked, uneven])
@pytest.mark.parametrize("collective", COLLECTIVES)
def test_the_model_agrees_with_the_simulator(collective, cluster):
    group, size = cluster(12), 12 * 9 << 15
    quotes = Pricer(collective, group, root=5).quotes(size)
    for name, quote in quotes.items():
        played = simulate(quote.schedule, group, size)
        for switch, both in uplink_bytes(quote.traffic, group, size).items():
            assert both == pytest.approx(played.uplinks[switch], rel=1e-3), (name, switch)
        # The model has ranks keep step, and the simulator lets them run ahead.
        assert 0.75 < quote.seconds / played.seconds < 1.6, name


def test_an_algorithm_is_forced_where_the_collective_has_it():
    hosts = ["a", "a", "b", "b"]
    assert [choose("all_reduce", hosts, 8, algorithm=name).algorithm for name in ALGORITHMS] == list(
        ALGORITHMS
    )
    assert choose("all_to_all", hosts, 8, algorithm="ring").algorithm == "direct"
    with pytest.raises(InputError, match="'rnig' is not an algorithm"):
        choose("all_reduce", hosts, 8, algorithm="rnig")


def test_bus_bandwidth_is_that_of_nccl_tests():
    assert [bus_factor(name, 8) for name in ("all_reduce", "all_gather", "reduce")] == [1.75, 0.875, 1]


def test_calibration_finds_slow_uplinks_that_no_file_states():
    group = racked(4, per_host=1, racks=2)
    hosts, racks = ("n0", "n1", "n2", "n3"), ("r0", "r1", "r0", "r1")
    real = replace(Costs(), network_latency=200e-6, host_bandwidth=2e9, uplink_bandwidth=47e6)

    def seconds(algorithm, size):
        return simulate(
            Pricer("all_reduce", group).quote(algorithm, size).schedule, group, size, real
        ).seconds

    timed = [(name, 8 << shift) for name in ("ring", "tree", "hierarchical") for shift in range(0, 19, 3)]
    costs, _ = fit_costs([Sample("all_reduce", a, hosts, size, seconds(a, size), racks) for a, size in timed])
    for algorithm in ("ring", "hierarchical", "direct"):
        predicted = Pricer("all_reduce", group, costs).quote(algorithm, 16 << 20).seconds
        assert predicted == pytest.approx(seconds(algorithm, 16 << 20), rel=0.2)
