import math

import numpy as np
import pytest

import onemesh as om
from onemesh.layout.blocks import factorings
from onemesh.runtime.controller.pool import Pool
from onemesh.science.stencil.decomposition.choice import Decomposition, arrange, best_decomposition


@pytest.mark.parametrize(
    ("shape", "workers", "kind", "counts"),
    [
        ((16384, 16384), 64, "auto", (8, 8)),
        ((16384, 16384), 64, "slab", (64, 1)),
        ((64, 4096), 8, "auto", (1, 8)),
        ((64, 4096), 8, "block", (2, 4)),
        ((90, 90, 90), 27, "auto", (3, 3, 3)),
        ((90, 90, 90), 16, "pencil", (4, 4, 1)),
        ((10, 90, 20), 7, "block", (1, 7, 1)),
        ((2, 3), 6, "auto", (2, 3)),
        ((5,), 9, "auto", (9,)),
    ],
)
def test_the_cut_moves_the_least(shape, workers, kind, counts):
    cut = best_decomposition(shape, workers, kind=kind)
    assert cut.counts == counts


def test_a_wide_halo_keeps_its_axis_whole():
    assert best_decomposition((64, 64), 4, halo=(8, 1)).counts == (1, 4)


def crossing(cut, places, group):
    """The halo cells that pass between groups of consecutive workers."""
    return sum(
        2 * cut.face(axis) * np.count_nonzero(np.diff(places // group, axis=axis))
        for axis in range(places.ndim)
    )


@pytest.mark.parametrize("workers", [8, 12, 16, 36, 64])
@pytest.mark.parametrize("shape", [(720, 720), (144, 576, 288)])
def test_hosts_take_bricks_of_pieces(shape, workers):
    for counts in factorings(workers, len(shape)):
        cut = Decomposition(shape, counts, (1,) * len(shape))
        places = arrange(cut, [(f"host{worker // 4}",) for worker in range(workers)])
        assert sorted(places.ravel()) == list(range(workers))
        assert crossing(cut, places, 4) <= crossing(cut, np.arange(workers).reshape(counts), 4)


def test_racks_take_bricks_of_hosts():
    cut = Decomposition((1024, 1024), (8, 8), (1, 1))
    places = arrange(cut, [("top", f"rack{w // 16}", f"host{w // 4}") for w in range(64)])
    # 2x2 pieces on a host and 4x4 in a rack: 3 lines across the grid each way, and 1.
    assert [crossing(cut, places, group) for group in (4, 16)] == [2 * 6 * 1024, 2 * 2 * 1024]


@pytest.mark.parametrize(
    ("shape", "counts"), [((512, 512), (4, 1)), ((512, 512), (2, 4)), ((512, 1024), (2, 4))]
)
def test_a_third_of_name_orders_halos_cross_between_two_racks(shape, counts):
    cut, hosts = Decomposition(shape, counts, (1, 1)), math.prod(counts)
    places = arrange(cut, [(f"rack{host // (hosts // 2)}", f"host{host}") for host in range(hosts)])
    racks_in_name_order = np.arange(hosts).reshape(counts) % 2
    assert 3 * crossing(cut, places, hosts // 2) == crossing(cut, racks_in_name_order, 1)


def test_hosts_of_unequal_size_keep_the_largest_faces():
    cut = Decomposition((30, 90), (3, 3), (1, 1))
    hosts = np.array([0] * 6 + [1] * 2 + [2])
    assert crossing(cut, hosts[arrange(cut, [(f"host{host}",) for host in hosts])], 1) == 2 * (30 + 30)


def test_decompose_gives_a_mesh_and_placements(device_type):
    for shape, workers, kind, local_shapes in [
        ((8, 8), 4, "auto", [(4, 4)] * 4),
        ((8, 8), 4, "slab", [(2, 8)] * 4),
        ((4, 10, 3), 3, "auto", [(4, 4, 3), (4, 3, 3), (4, 3, 3)]),
        ((5,), 1, "block", [(5,)]),
    ]:
        mesh, placements = om.decompose(shape, workers, device_type, kind=kind)
        assert (math.prod(mesh.shape), mesh.device_type) == (workers, device_type)
        assert om.zeros(shape, device_mesh=mesh, placements=placements).local_shapes == local_shapes


def test_decompose_puts_the_largest_faces_within_a_rack(monkeypatch):
    workers = om.init_device_mesh("cpu", (4,)).workers
    monkeypatch.setattr(
        Pool, "path", lambda _, worker: (f"rack{workers.index(worker) // 2}", f"host{worker}")
    )
    a, b, c, d = workers
    assert om.decompose((10, 8), 4)[0].worker_ids == [[a, b], [c, d]]
    assert om.decompose((8, 10), 4)[0].worker_ids == [[a, c], [b, d]]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"shape": (4, 0)}, "shape"),
        ({"shape": (2, 2, 2, 2)}, "shape"),
        ({"num_workers": 0}, "num_workers"),
        ({"halo": (1, 1, 1)}, "halo"),
        ({"kind": "cube"}, "'cube'"),
        ({"device_type": "tpu"}, "'tpu'"),
    ],
)
def test_bad_arguments_are_named(arguments, message):
    with pytest.raises(ValueError, match=message):
        om.decompose(**{"shape": (8, 8), "num_workers": 2} | arguments)
