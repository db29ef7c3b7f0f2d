from itertools import pairwise

import numpy as np
import pytest

from onemesh.collectives.calibration.file import Calibration
from onemesh.collectives.choice import Pricer
from onemesh.report import timeline
from onemesh.report.grid import grid_section
from onemesh.report.network import example_group, network_section
from onemesh.report.times import times_section
from onemesh.science.stencil.decomposition.scaling import Problem
from tests.clusters import flat, racked


def test_name_order_crosses_a_rack_for_each_host_and_ours_once():
    ring = network_section(example_group(), None, 1600)["overlays"]["ring"]
    assert (
        ring["name"]["uplinks"] == [None] + [4 * 3000] * 4 and ring["ours"]["uplinks"] == [None] + [3000] * 4
    )
    assert sorted(ring["ours"]["links"][0]) == [[host, (host + 1) % 16] for host in range(16)]


def test_our_order_is_not_slower_where_the_uplinks_are_ample():
    overlays = network_section(racked(120, per_host=1, racks=5, uplink=1e12), None, 1 << 28)["overlays"]
    for both in overlays.values():
        assert both["ours"]["seconds"] <= 1.01 * both["name"]["seconds"]


def test_the_choice_changes_at_each_crossover():
    group = flat(64)
    winners, pricer = times_section(group, Calibration(), [])[0]["winners"], Pricer("all_reduce", group)
    assert (winners[0][1], winners[-1][1]) == ("tree", "ring")
    for (_, before), (size, after) in pairwise(winners):
        assert [next(iter(pricer.quotes(size * factor))) for factor in (0.98, 1.02)] == [before, after]


def test_each_rack_gets_a_square_of_blocks():
    *_, blocks = grid_section(Problem((1024, 1024)), example_group(), None)["decompositions"]
    colours = np.reshape(blocks["colours"], blocks["counts"])
    assert blocks["halo_bytes"] == 4 * 256 * 8
    assert (colours == np.kron(colours[::2, ::2], np.ones((2, 2)))).all() and len(set(colours.flat)) == 4


def test_a_long_trace_is_drawn_coarser_but_summed_exactly(trace_file, monkeypatch):
    monkeypatch.setattr(timeline, "_MOST_SPANS", 50)
    events = [(3, 0, "compute", "mm", 10 * i, 7) for i in range(500)]
    events += [(3, 0, "wait", "idle", 10 * i + 7, 3) for i in range(500)] + [
        (3, 1, "communication", "move", 0, 5)
    ]
    (worker,) = timeline.timeline_section(trace_file(events))["workers"]
    assert worker["totals"] == {"compute": 3500, "communication": 0, "wait": 1500, "hidden": 5}
    assert len(worker["spans"]) < 110 and {span[2] for span in worker["spans"]} == {"compute", "hidden"}
    assert sum(span[1] for span in worker["spans"]) == pytest.approx(5005)
