from onemesh.layout.layout import Layout
from onemesh.layout.mesh import DeviceMesh
from onemesh.layout.picture import Picture
from onemesh.layout.placements import Replicate, Shard
from onemesh.layout.reshape import reshaped


def test_copies_and_empty_workers_are_named():
    mesh = DeviceMesh("cpu", [[0, 1, 2], [3, 4, 5]])
    picture = Picture(Layout.of(mesh, (2, 4), [Replicate(), Shard(0)]), "int64")
    assert picture.rows == [("dim 0 [0:1]", [[0, 3]]), ("dim 0 [1:2]", [[1, 4]])]
    assert picture.notes == ["Nothing is on workers 2, 5."]


def test_the_middle_of_many_ranges_is_left_out():
    _, flat = reshaped(Layout.of(DeviceMesh("cpu", [0, 1]), (100, 2), [Shard(1)]), (200,))
    picture = Picture(flat, "int64")
    assert picture.columns[5:8] == ["dim 0 [5:6]", "…", "dim 0 [194:195]"]
    assert picture.rows == [("", [[0], [1]] * 3 + [[]] + [[0], [1]] * 3)]


def test_names_are_never_markup():
    picture = Picture(Layout.of(DeviceMesh("cpu", [0, 1], ["<b>[/x]"]), (4,), [Shard(0)]), "bool")
    assert "<b>" not in picture._repr_html_() and "&lt;b&gt;[/x]" in picture._repr_html_()
    assert "<b>[/x]=2" in repr(picture)
