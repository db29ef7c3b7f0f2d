import pytest

from onemesh.layout.layout import Layout, Split
from onemesh.layout.mesh import DeviceMesh
from onemesh.layout.succession import keepers, successors_of

ROOT = DeviceMesh("cpu", [[[0, 1], [2, 3]], [[4, 5], [6, 7]]], ["pp", "dp", "tp"])
STAGES = ROOT.unbind("pp")


def after(lost, spares=(), meshes=(ROOT, *STAGES)):
    found = successors_of(meshes, lost, spares, [w for w in (*range(8), *spares) if w not in lost])
    return [found.get(mesh, mesh).worker_ids for mesh in meshes]


def test_a_spare_takes_the_place_of_a_lost_worker_in_every_mesh():
    assert after({2}, [9])[1:] == [[[0, 1], [9, 3]], [[4, 5], [6, 7]]]


def test_without_one_all_stages_give_up_the_same_replica_whose_workers_then_stand_in():
    assert after({2})[1:] == [[[0, 1]], [[4, 5]]]
    assert after({1, 6})[1:] == [[[2, 3]], [[0, 7]]]


def test_a_stage_without_workers_shares_anothers():
    line = DeviceMesh("cpu", [0, 1, 2], ["pp"])
    assert after({1}, meshes=[line, *line.unbind("pp")])[1:] == [[0], [2], [2]]


def test_a_layout_keeps_its_cuts_along_the_axes_that_stay():
    heads = Split.of_lengths((1,), [6, 3]).over(STAGES[0], (0, 1))
    smaller = DeviceMesh("cpu", [[0, 1]], ["dp", "tp"])
    assert Layout(STAGES[0], (heads,)).carried_to(smaller).local_shapes == ((6,), (3,))


@pytest.mark.parametrize(
    ("paths", "level"),
    [
        (["a1", "a1", "a2", "a2", "b3", "b3", "b4", "b4"], 0),
        (["a1", "a2", "b3", "c4", "c5"], 0),
        (["a1", "a1", "a2", "a3", "a3"], 1),
    ],
)
def test_copies_go_to_another_rack_or_else_another_host(paths, level):
    found = keepers(dict(enumerate(paths)))
    assert sorted(found.values()) == list(range(len(paths)))
    assert all(paths[own][level] != paths[other][level] for own, other in found.items())
