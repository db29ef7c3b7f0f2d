import random

from onemesh.layout.layout import Split
from onemesh.layout.mesh import DeviceMesh
from onemesh.layout.windows import Window
from tests.layouts import random_mesh, random_split


def random_window(rng):
    size, source = rng.randint(1, 12), rng.randint(1, 12)
    return rng.choice(
        [
            Window.sliding(size, source, rng.randint(1, 5), rng.randint(1, 3), rng.randint(0, 4)),
            Window.adaptive(size, source),
            Window.embedding(size, source, rng.randint(-3, 3), rng.randint(1, 3)),
        ]
    )


def test_the_reverse_names_the_results_that_read_each_input():
    rng = random.Random(0)
    for _ in range(300):
        window = random_window(rng)
        for index in range(window.source):
            readers = [i for i in range(window.size) if index in range(*window.bounds(i))]
            assert [*range(*window.reversed().bounds(index))] == readers


def test_a_result_is_split_in_order():
    rng = random.Random(1)
    for _ in range(500):
        window, mesh = random_window(rng), random_mesh(rng)
        placed = window.placed(random_split(rng, mesh, window.source, (0,)), mesh)
        assert placed.in_order and (placed.size, placed.axes) == (window.size, (0,))


def test_a_one_sided_window_does_not_drag_the_pieces_along():
    mesh = DeviceMesh("cpu", [0, 1, 2])
    start = split = Split.whole(90).over(mesh, (0,))
    for _ in range(20):
        split = Window.sliding(90, 91, 2).placed(Window.embedding(91, 90, 1).placed(split, mesh), mesh)
    assert split == start
