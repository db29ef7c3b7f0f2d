import pickle
from concurrent.futures import ThreadPoolExecutor

from onemesh import DeviceMesh, Shard
from onemesh.layout import layout
from onemesh.layout.layout import Layout, Split

MESH = DeviceMesh("cpu", [0, 1, 2])


def test_equal_layouts_are_one_object_however_they_are_made():
    balanced = Layout.of(MESH, (7, 2), [Shard(0)])
    assert balanced is Layout(MESH, (Split.cut_at((0,), [0, 3, 5, 7]), Split.whole(2)))
    shuffled = balanced.with_split(0, Split((0,), [((4, 7),), ((0, 1), (2, 4)), ((1, 2),)]))
    assert shuffled is not balanced and shuffled.local_shapes == ((3, 2), (3, 2), (1, 2))
    assert pickle.loads(pickle.dumps(shuffled)) is shuffled
    with ThreadPoolExecutor(4) as threads:
        made = list(threads.map(lambda _: [Layout.of(MESH, (n,), [Shard(0)]) for n in range(300)], range(4)))
    assert all(a is b for own in made for a, b in zip(own, made[0]))


def test_a_layout_that_nothing_uses_is_forgotten():
    before = len(layout._layouts)
    for length in range(1000):
        Layout.replicated(MESH, (length, 977))
    assert len(layout._layouts) <= before
