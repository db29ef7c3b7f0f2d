from onemesh.topology.model import Host, Node, Topology, with_racks
from onemesh.topology.ordering import distance, order_hosts, order_workers

RACKS = Topology(
    {"n1": Host("a"), "n2": Host("b"), "n3": Host("a"), "n4": Host("b")},
    {"top": Node(), "a": Node("top"), "b": Node("top")},
)


def test_names_sort_as_numbers():
    assert order_hosts(["node66", "node7", "node010", "node7"]) == ["node7", "node010", "node66"]


def test_a_ring_visits_each_rack_once_and_unknown_hosts_last():
    assert order_hosts(["n0", "n1", "n2", "N3.example.org", "n4"], RACKS) == [
        "n1",
        "N3.example.org",
        "n2",
        "n4",
        "n0",
    ]


def test_workers_of_one_host_stay_together_and_in_order():
    assert order_workers(["n2", "n1", "n2", "n3", "n1"], topology=RACKS) == [1, 4, 3, 0, 2]


def test_rack_ids_stand_in_for_a_file_but_do_not_override_it():
    assert order_workers(["w", "x", "y", "z"], ["r10", "r9", "r10", "r9"]) == [1, 3, 0, 2]
    assert with_racks(RACKS, {"n1": "b"}).path("n1") == ("top", "a")


def test_distance_counts_links():
    assert [distance("n1", other, RACKS) for other in ("n1", "n3", "n2")] == [0, 2, 4]
